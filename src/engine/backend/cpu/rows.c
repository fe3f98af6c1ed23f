// Drivers for the ops that treat each row or element on its own.
#include <math.h>

#include "engine/backend/cpu/internal.h"

// By copying what is there already, which is quick under sanitizers too.
static void repeat(char *row, int64_t bytes, const void *element, int64_t size) {
    enum { MAX_AT_ONCE = 4096 };
    memcpy(row, element, (size_t)min_i64(size, bytes));
    for (int64_t done = size, step; done < bytes; done += step) {
        step = min_i64(min_i64(done, MAX_AT_ONCE), bytes - done);
        memcpy(row + done, row, (size_t)step);
    }
}

static void fill_rows(const void *args, int64_t first, int64_t end) {
    const FillArgs *a = args;
    const int64_t size = dtype_size(a->out.dtype), bytes = a->out.cols * size;
    const uint16_t half = bf16_from_f32(a->value);
    const void *element = a->out.dtype == DTYPE_BF16 ? (const void *)&half : &a->value;
    for (int64_t i = first; i < end; i++) {
        if (a->value == 0)
            memset(tensor_at(a->out, i, 0), 0, (size_t)bytes);
        else
            repeat(tensor_at(a->out, i, 0), bytes, element, size);
    }
}

void cpu_fill(const Backend *backend, const FillArgs *a, Workspace *workspace) {
    parallel_ranges(backend, fill_rows, a, a->out.rows, a->out.cols);
}

void cpu_fill_normal(const Backend *backend, const FillNormalArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->random->fill_normal, a, a->out.rows, a->out.cols);
}

void cpu_convert(const Backend *backend, const ConvertArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->convert, a, a->x.rows, a->x.cols);
}

static void copy_rows(const void *args, int64_t first, int64_t end) {
    const CopyRowsArgs *a = args;
    const int32_t *from = (const int32_t *)a->from.data, *to = (const int32_t *)a->to.data;
    const size_t bytes = (size_t)(a->x.cols * dtype_size(a->x.dtype));
    for (int64_t i = first; i < end; i++) {
        void *row = tensor_at(a->out, to ? to[i] : i, 0);
        if (from && from[i] < 0)
            memset(row, 0, bytes);
        else
            memcpy(row, tensor_at(a->x, from ? from[i] : i, 0), bytes);
    }
}

void cpu_copy_rows(const Backend *backend, const CopyRowsArgs *a, Workspace *workspace) {
    parallel_ranges(backend, copy_rows, a, tensor_present(a->to) ? a->x.rows : a->out.rows,
                    a->x.cols);
}

void cpu_add_parts(const Backend *backend, const AddPartsArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->add_parts, a, a->out.rows, a->out.cols);
}

void cpu_embed(const Backend *backend, const EmbedArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->embed, a, a->out.rows, a->out.cols);
}

// The tokens that share an id form a chain, which one thread sums in FP32 and rounds once.
typedef struct {
    const EmbedBackwardArgs *args;
    const RowKernels *kernels;
    int32_t *first, *next; // [V] and [T]
} EmbedJob;

static EmbedJob plan_embed_backward(const Backend *backend, const EmbedBackwardArgs *a,
                                    Workspace *workspace) {
    EmbedJob job = {a, kernels_of(backend)->rows, workspace_take(workspace, a->grad.rows * 4)};
    job.next = workspace_take(workspace, a->ids.rows * 4);
    return job;
}

// The table's row that token t adds to, or -1.
static int64_t row_to_add_to(const EmbedBackwardArgs *a, int64_t t) {
    const int64_t id = *(const int32_t *)tensor_at(a->ids, t, 0);
    return id != a->skipped_id && range_has((Range){a->first_id, a->grad.rows}, id)
               ? id - a->first_id
               : -1;
}

static void embed_chains(const void *context, int64_t first, int64_t end) {
    const EmbedJob *job = context;
    for (int64_t t = first; t < end; t++) {
        const int64_t row = row_to_add_to(job->args, t);
        if (row >= 0 && job->first[row] == t)
            job->kernels->embed_backward(job->args, job->next, t);
    }
}

void cpu_embed_backward_size(const Backend *backend, const EmbedBackwardArgs *a,
                             Workspace *workspace) {
    plan_embed_backward(backend, a, workspace);
}

void cpu_embed_backward(const Backend *backend, const EmbedBackwardArgs *a, Workspace *workspace) {
    const EmbedJob job = plan_embed_backward(backend, a, workspace);
    memset(job.first, 0xFF, (size_t)a->grad.rows * sizeof *job.first);
    for (int64_t t = a->ids.rows - 1; t >= 0; t--) {
        const int64_t row = row_to_add_to(a, t);
        if (row >= 0) {
            job.next[t] = job.first[row];
            job.first[row] = (int32_t)t;
        }
    }
    parallel_ranges(backend, embed_chains, &job, a->dy.rows, a->dy.cols);
}

void cpu_norm(const Backend *backend, const NormArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->norm, a, a->x.rows, a->x.cols);
}

// Fixed blocks of rows each sum their own dgain and dbias, which are then added in order.
typedef struct {
    const NormBackwardArgs *args;
    RangeKernel *kernel;
    int64_t block_rows;
    Tensor dgains, dbiases; // F32 [blocks, d]
} NormBackwardJob;

static NormBackwardJob plan_norm_backward(const Backend *backend, const NormBackwardArgs *a,
                                          Workspace *workspace) {
    NormBackwardJob job = {a,
                           kernels_of(backend)->rows->norm_backward,
                           max_i64(32, ceil_div(a->x.rows, 256)),
                           {0},
                           {0}};
    const int64_t blocks = ceil_div(a->x.rows, job.block_rows);
    job.dgains = workspace_tensor(workspace, DTYPE_F32, blocks, a->x.cols);
    if (tensor_present(a->dbias))
        job.dbiases = workspace_tensor(workspace, DTYPE_F32, blocks, a->x.cols);
    return job;
}

static Tensor zeroed_row(Tensor rows, int64_t index) {
    const Tensor row = tensor_rows(rows, index, 1);
    if (tensor_present(row))
        memset(row.data, 0, (size_t)tensor_bytes(row));
    return row;
}

static void norm_backward_task(const void *context, int64_t block, Workspace *scratch) {
    const NormBackwardJob *job = context;
    NormBackwardArgs part = *job->args;
    part.dgain = zeroed_row(job->dgains, block);
    part.dbias = zeroed_row(job->dbiases, block);
    job->kernel(&part, block * job->block_rows,
                min_i64((block + 1) * job->block_rows, part.x.rows));
}

static void add_rows(Tensor total, Tensor parts) {
    for (int64_t i = 0; tensor_present(total) && i < parts.rows; i++) {
        float *restrict sum = tensor_at(total, 0, 0);
        const float *restrict part = tensor_at(parts, i, 0);
        for (int64_t j = 0; j < parts.cols; j++)
            sum[j] += part[j];
    }
}

void cpu_norm_backward_size(const Backend *backend, const NormBackwardArgs *a,
                            Workspace *workspace) {
    plan_norm_backward(backend, a, workspace);
}

void cpu_norm_backward(const Backend *backend, const NormBackwardArgs *a, Workspace *workspace) {
    const NormBackwardJob job = plan_norm_backward(backend, a, workspace);
    parallel_tasks(backend, norm_backward_task, &job, job.dgains.rows, (ThreadWorkspaces){0});
    add_rows(a->dgain, job.dgains);
    add_rows(a->dbias, job.dbiases);
}

static void rope_table_rows(const void *args, int64_t first, int64_t end) {
    const RopeTableArgs *a = args;
    const float *frequencies = tensor_at(a->frequencies, 0, 0);
    const int32_t *positions = tensor_at(a->positions, 0, 0);
    const int64_t pairs = a->frequencies.cols;
    for (int64_t t = first; t < end; t++) {
        float *row = tensor_at(a->out, t, 0);
        for (int64_t i = 0; i < pairs; i++)
            sincosf((float)positions[t] * frequencies[i], &row[pairs + i], &row[i]);
        for (int64_t i = 0; i < 2 * pairs; i++)
            row[i] *= a->scale;
    }
}

void cpu_rope_table(const Backend *backend, const RopeTableArgs *a, Workspace *workspace) {
    parallel_ranges(backend, rope_table_rows, a, a->out.rows, a->out.cols);
}

void cpu_rope(const Backend *backend, const RopeArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->rope, a, a->x.rows, a->x.cols);
}

void cpu_swiglu(const Backend *backend, const SwigluArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->swiglu, a, a->out.rows, a->out.cols);
}

void cpu_swiglu_backward(const Backend *backend, const SwigluBackwardArgs *a,
                         Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->swiglu_backward, a, a->dy.rows, a->dy.cols);
}

void cpu_cross_entropy(const Backend *backend, const CrossEntropyArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->cross_entropy, a, a->logits.rows,
                    a->logits.cols);
}

void cpu_part_softmax(const Backend *backend, const PartSoftmaxArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->part_softmax, a, a->logits.rows,
                    a->logits.cols);
}

void cpu_part_cross_entropy(const Backend *backend, const PartCrossEntropyArgs *a,
                            Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->part_cross_entropy, a, a->losses.rows,
                    a->part.logits.cols);
}

void cpu_combine(const Backend *backend, const CombineArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->rows->combine, a, a->out.rows, a->out.cols);
}
