// Plain and batched products.
#include "engine/backend/cpu/blocking.h"

typedef struct {
    const MatmulArgs *args;
    Blocking plan;
} MatmulJob;

static MatmulJob plan_matmul(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    const GemmBounds whole = {a->out.rows, a->out.cols, a->transpose_a ? a->a.rows : a->a.cols,
                              a->out.dtype, a->mxfp8.a || a->mxfp8.b};
    return (MatmulJob){a, plan_blocks(backend, gemm_kernels(backend, a->a.dtype, a->b.dtype), whole,
                                      max_i64(a->batch, 1), workspace)};
}

static Gemm matmul_block(const void *context, int64_t index) {
    const MatmulJob *job = context;
    const MatmulArgs *a = job->args;
    const int64_t blocks = job->plan.row_blocks * job->plan.col_blocks, item = index / blocks;
    const Gemm gemm = {
        .target = {rows_of(tensor_advance(a->out, item * a->out_step)),
                   rows_of(tensor_advance(a->addend, item * a->out_step)), a->out.rows,
                   a->out.cols},
        .a = {rows_of(tensor_advance(a->a, item * a->a_step)), !a->transpose_a, a->mxfp8.a},
        .b = {rows_of(tensor_advance(a->b, item * a->b_step)), a->transpose_b, a->mxfp8.b},
        .depth = job->plan.task.depth,
    };
    return block_of(&job->plan, &gemm, index % blocks);
}

static void matmul_task(const void *job, int64_t index, Workspace *scratch) {
    run_block(&((const MatmulJob *)job)->plan, matmul_block, job, index, scratch);
}

void cpu_matmul_size(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    plan_matmul(backend, a, workspace);
}

void cpu_matmul(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    MatmulJob job = plan_matmul(backend, a, workspace);
    job.plan.tasks = max_i64(a->batch, 1) * job.plan.row_blocks * job.plan.col_blocks;
    parallel_tasks(backend, matmul_task, &job, job.plan.tasks, job.plan.workspaces);
}
