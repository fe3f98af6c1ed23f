#include "engine/backend/cpu/blocking.h"

enum { MAX_TASK_ROWS = 1056 };

static bool spreads_evenly(int64_t tasks, int64_t threads) {
    return tasks % threads == 0 || tasks >= 8 * threads;
}

Blocking plan_blocks(const Backend *backend, const GemmKernels *kernels, GemmBounds whole,
                     int64_t count, Workspace *workspace) {
    Blocking plan = {backend, .kernels = kernels, .task = whole};
    int64_t row_cuts = ceil_div(whole.rows, MAX_TASK_ROWS);
    int64_t col_cuts = ceil_div(whole.cols, gemm_block_cols(backend, kernels, whole.depth));
    for (;;) {
        plan.task.rows = round_up(ceil_div(whole.rows, row_cuts), kernels->tile_rows);
        plan.task.cols = round_up(ceil_div(whole.cols, col_cuts), kernels->tile_cols);
        plan.row_blocks = ceil_div(whole.rows, plan.task.rows);
        plan.col_blocks = ceil_div(whole.cols, plan.task.cols);
        if (spreads_evenly(count * plan.row_blocks * plan.col_blocks, backend->threads) ||
            max_i64(plan.task.rows, plan.task.cols) <= MIN_TASK_SIDE ||
            plan.task.rows * plan.task.cols * whole.depth <= MIN_TASK_MULTIPLY_ADDS)
            break;
        ++*(plan.task.rows >= plan.task.cols ? &row_cuts : &col_cuts);
    }
    Workspace one = {0};
    gemm_take_buffers(backend, kernels, plan.task, &one);
    plan.workspaces = take_thread_workspaces(backend, workspace, one);
    return plan;
}

Gemm block_of(const Blocking *plan, const Gemm *gemm, int64_t block) {
    return gemm_block(gemm, block / plan->col_blocks * plan->task.rows,
                      block % plan->col_blocks * plan->task.cols, plan->task.rows, plan->task.cols);
}

void run_block(const Blocking *plan, Gemm (*find)(const void *job, int64_t task), const void *job,
               int64_t task, Workspace *scratch) {
    const GemmBuffers buffers =
        gemm_take_buffers(plan->backend, plan->kernels, plan->task, scratch);
    const int64_t later = task + plan->backend->threads;
    const Gemm block = find(job, task), next = later < plan->tasks ? find(job, later) : (Gemm){0};
    gemm_run(&block, next.depth && next.target.rows && next.target.cols ? &next : NULL, &buffers);
}
