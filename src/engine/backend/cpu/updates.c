// Drivers for the optimizer's ops.
#include "engine/backend/cpu/internal.h"

enum { REDUCE_BLOCK = 1 << 16 }; // fixed, so that the order of the sum is too

typedef struct {
    const ReduceArgs *args;
    const UpdateKernels *kernels;
    int64_t blocks;
    double *sums;
} ReduceJob;

static ReduceJob plan_reduce(const Backend *backend, const ReduceArgs *a, Workspace *workspace) {
    const int64_t blocks = ceil_div(tensor_elements(a->x), REDUCE_BLOCK);
    return (ReduceJob){a, kernels_of(backend)->updates, blocks,
                       workspace_take(workspace, blocks * (int64_t)sizeof(double))};
}

static void reduce_task(const void *context, int64_t block, Workspace *scratch) {
    const ReduceJob *job = context;
    const int64_t end = min_i64((block + 1) * REDUCE_BLOCK, tensor_elements(job->args->x));
    job->sums[block] = job->kernels->reduce(job->args, block * REDUCE_BLOCK, end);
}

void cpu_reduce_size(const Backend *backend, const ReduceArgs *a, Workspace *workspace) {
    plan_reduce(backend, a, workspace);
}

void cpu_reduce(const Backend *backend, const ReduceArgs *a, Workspace *workspace) {
    const ReduceJob job = plan_reduce(backend, a, workspace);
    parallel_tasks(backend, reduce_task, &job, job.blocks, (ThreadWorkspaces){0});
    double *total = tensor_at(a->total, 0, 0);
    for (int64_t block = 0; block < job.blocks; block++)
        *total += job.sums[block];
}

void cpu_blend(const Backend *backend, const BlendArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->updates->blend, a, tensor_elements(a->out), 1);
}

void cpu_set_weights(const Backend *backend, const SetWeightsArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->updates->set_weights, a,
                    tensor_elements(a->weights.value), 1);
}

void cpu_adamw(const Backend *backend, const AdamwArgs *a, Workspace *workspace) {
    parallel_ranges(backend, kernels_of(backend)->updates->adamw, a, tensor_elements(a->grad), 1);
}

void cpu_column_max(const Backend *backend, const ColumnMaxArgs *a, Workspace *workspace) {
    const int32_t *real = tensor_at(a->real, 0, 0);
    float *out = tensor_at(a->out, 0, 0);
    for (int64_t t = 0; t < a->x.rows; t++) {
        const float *row = tensor_at(a->x, t, 0);
        for (int64_t j = 0; j < a->x.cols && real[t]; j++)
            out[j] = row[j] > out[j] ? row[j] : out[j];
    }
}

void cpu_balance_bias(const Backend *backend, const BalanceBiasArgs *a, Workspace *workspace) {
    const int64_t *load = tensor_at(a->load, 0, 0), experts = a->load.cols;
    float *bias = tensor_at(a->bias, 0, 0);
    int64_t total = 0;
    for (int64_t e = 0; e < experts; e++)
        total += load[e];
    for (int64_t e = 0; e < experts; e++)
        bias[e] += a->rate * (float)((load[e] * experts < total) - (load[e] * experts > total));
}
