// The indexer's scores and top-k, a block of queries at a time: memory is linear in the sequence.
#include "backend/cpu/gemm.h"
#include "backend/cpu/internal.h"

enum { BLOCK_HEAD_ROWS = 192, BLOCK_KEYS = 256 };

typedef struct {
    const IndexSelectArgs *args;
    const Backend *backend;
    int64_t block_queries, blocks_per_sequence;
} IndexJob;

typedef struct {
    GemmSpace gemm;
    Tensor dots;   // F32 [queries * J, BLOCK_KEYS]
    Tensor scores; // F32 [queries, seq_len]
} IndexSpace;

static IndexSpace take_index_space(const IndexJob *job, Workspace *workspace) {
    const IndexSelectArgs *a = job->args;
    const GemmBounds bounds = {job->block_queries * a->weights.cols,
                               min_i64(BLOCK_KEYS, a->seq_len), a->keys.cols, DTYPE_F32};
    IndexSpace space;
    space.gemm = gemm_take_space(gemm_kernels(job->backend, a->queries.dtype, a->keys.dtype),
                                 bounds, workspace);
    space.dots = workspace_tensor(workspace, DTYPE_F32, bounds.rows, bounds.cols);
    space.scores = workspace_tensor(workspace, DTYPE_F32, job->block_queries, a->seq_len);
    return space;
}

// Scores queries [first, end) against keys [first_key, end).
static void score_block(const IndexJob *job, const IndexSpace *space, int64_t first, int64_t end,
                        int64_t first_key) {
    const IndexSelectArgs *a = job->args;
    const int64_t heads = a->weights.cols;
    const Rows queries =
        rows_of(tensor_reshape(tensor_rows(a->queries, first, end - first), a->keys.cols));
    for (int64_t key = first_key; key < end; key += BLOCK_KEYS) {
        const int64_t keys = min_i64(BLOCK_KEYS, end - key);
        gemm_run(&(Gemm){.target = {.out = rows_of(space->dots),
                                    .rows = (end - first) * heads,
                                    .cols = keys},
                         .a = {queries, true},
                         .b = {rows_from(rows_of(a->keys), key, 0), true},
                         .depth = a->keys.cols},
                 &space->gemm);
        for (int64_t t = first; t < end; t++)
            kernels_of(job->backend)
                ->attention->index_scores(tensor_at(space->scores, t - first, key - first_key),
                                          tensor_at(space->dots, (t - first) * heads, 0),
                                          space->dots.stride, tensor_at(a->weights, t, 0), heads,
                                          keys);
    }
}

static void index_task(const void *context, int64_t index, Workspace *own) {
    const IndexJob *job = context;
    const IndexSelectArgs *a = job->args;
    const int64_t sequences = a->keys.rows / a->seq_len, top_k = a->selection.cols;
    const int64_t block = job->blocks_per_sequence - 1 - index / sequences; // the longest first
    const int64_t sequence_start = index % sequences * a->seq_len;
    const int64_t first = sequence_start + block * job->block_queries;
    const int64_t end = min_i64(first + job->block_queries, sequence_start + a->seq_len);
    const int32_t *starts = tensor_at(a->starts, 0, 0);

    // A query that sees at most top-k keys takes them all, and needs no scores.
    int64_t first_scored = first;
    while (first_scored < end && first_scored + 1 - starts[first_scored] <= top_k)
        first_scored++;
    const IndexSpace space = take_index_space(job, own);
    if (first_scored < end)
        score_block(job, &space, first_scored, end, starts[first_scored]);

    for (int64_t t = first; t < end; t++) {
        int32_t *selected = tensor_at(a->selection, t, 0);
        const int64_t visible = t + 1 - starts[t];
        if (visible > top_k) {
            float *scores =
                tensor_at(space.scores, t - first_scored, starts[t] - starts[first_scored]);
            kernels_of(job->backend)->attention->top_k(selected, top_k, scores, visible, starts[t]);
        } else {
            for (int64_t i = 0; i < top_k; i++)
                selected[i] = i < visible ? (int32_t)(starts[t] + i) : -1;
        }
    }
}

static ThreadWorkspaces plan_index(IndexJob *job, const Backend *backend, const IndexSelectArgs *a,
                                   Workspace *workspace) {
    const int64_t queries = min_i64(ceil_div(BLOCK_HEAD_ROWS, a->weights.cols), a->seq_len);
    *job = (IndexJob){a, backend, queries, ceil_div(a->seq_len, queries)};
    Workspace one = {0};
    take_index_space(job, &one);
    return take_thread_workspaces(backend, workspace, one);
}

void cpu_index_select_size(const Backend *backend, const IndexSelectArgs *a, Workspace *workspace) {
    plan_index(&(IndexJob){0}, backend, a, workspace);
}

void cpu_index_select(const Backend *backend, const IndexSelectArgs *a, Workspace *workspace) {
    IndexJob job;
    const ThreadWorkspaces workspaces = plan_index(&job, backend, a, workspace);
    parallel_tasks(backend, index_task, &job, a->keys.rows / a->seq_len * job.blocks_per_sequence,
                   workspaces);
}
