// Plain, batched and grouped products. Each task is one block of an output, summed over the whole
// depth by one thread, so threads share nothing and wait only at the end.
#include "backend/cpu/gemm.h"
#include "backend/cpu/internal.h"

enum { MOST_TASK_ROWS = 1056, LEAST_TASK_SIDE = 48, LEAST_TASK_MULTIPLY_ADDS = 1 << 19 };

typedef struct {
    const Backend *backend;
    const GemmKernels *kernels;
    GemmBounds task; // the largest block
    int64_t row_blocks, col_blocks, tasks;
    ThreadWorkspaces workspaces;
} Blocking;

static bool spreads_evenly(int64_t tasks, int64_t threads) {
    return tasks % threads == 0 || tasks >= 8 * threads;
}

// Cuts each of `count` products into the fewest cache-sized blocks that keep all threads busy.
static Blocking plan_blocks(const Backend *backend, const GemmKernels *kernels, GemmBounds whole,
                            int64_t count, Workspace *workspace) {
    Blocking plan = {backend, .kernels = kernels, .task = whole};
    int64_t row_cuts = ceil_div(whole.rows, MOST_TASK_ROWS);
    int64_t col_cuts = ceil_div(whole.cols, gemm_block_cols(backend, kernels, whole.depth));
    for (;;) {
        plan.task.rows = round_up(ceil_div(whole.rows, row_cuts), kernels->tile_rows);
        plan.task.cols = round_up(ceil_div(whole.cols, col_cuts), kernels->tile_cols);
        plan.row_blocks = ceil_div(whole.rows, plan.task.rows);
        plan.col_blocks = ceil_div(whole.cols, plan.task.cols);
        if (spreads_evenly(count * plan.row_blocks * plan.col_blocks, backend->threads) ||
            max_i64(plan.task.rows, plan.task.cols) <= LEAST_TASK_SIDE ||
            plan.task.rows * plan.task.cols * whole.depth <= LEAST_TASK_MULTIPLY_ADDS)
            break;
        ++*(plan.task.rows >= plan.task.cols ? &row_cuts : &col_cuts);
    }
    Workspace one = {0};
    gemm_take_space(backend, kernels, plan.task, &one);
    plan.workspaces = take_thread_workspaces(backend, workspace, one);
    return plan;
}

static Gemm block_of(const Blocking *plan, const Gemm *gemm, int64_t block) {
    return gemm_block(gemm, block / plan->col_blocks * plan->task.rows,
                      block % plan->col_blocks * plan->task.cols, plan->task.rows, plan->task.cols);
}

// `find` gives a task's block.
static void run_block(const Blocking *plan, Gemm (*find)(const void *job, int64_t task),
                      const void *job, int64_t task, Workspace *own) {
    const GemmSpace space = gemm_take_space(plan->backend, plan->kernels, plan->task, own);
    const int64_t later = task + plan->backend->threads;
    const Gemm block = find(job, task), next = later < plan->tasks ? find(job, later) : (Gemm){0};
    gemm_run(&block, next.depth ? &next : NULL, &space);
}

static Rows indexed_rows(Tensor x, Tensor index, int64_t first) {
    Rows rows = rows_of(x);
    rows.index = (const int32_t *)index.data;
    return rows_from(rows, first, 0);
}

// ---- matmul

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

static void matmul_task(const void *job, int64_t index, Workspace *own) {
    run_block(&((const MatmulJob *)job)->plan, matmul_block, job, index, own);
}

void cpu_matmul_size(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    plan_matmul(backend, a, workspace);
}

void cpu_matmul(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    MatmulJob job = plan_matmul(backend, a, workspace);
    job.plan.tasks = max_i64(a->batch, 1) * job.plan.row_blocks * job.plan.col_blocks;
    parallel_tasks(backend, matmul_task, &job, job.plan.tasks, job.plan.workspaces);
}

// ---- Grouped products

// Some of one expert's rows.
typedef struct {
    int32_t expert, first, count;
} Run;

// Longest first, so that the last tasks to finish are short. The lists are brief.
static void insert_run(Run *runs, int64_t count, Run run) {
    for (; count > 0 && runs[count - 1].count < run.count; count--)
        runs[count] = runs[count - 1];
    runs[count] = run;
}

typedef struct {
    const GroupedMatmulArgs *args;
    Blocking plan;
    Run *runs;
} GroupedJob;

static GroupedJob plan_grouped(const Backend *backend, const GroupedMatmulArgs *a,
                               Workspace *workspace) {
    const int64_t experts = a->offsets.cols - 1;
    // One expert may get every row, so plan as if it had.
    const GemmBounds whole = {a->out.rows, a->out.cols, a->x.cols, a->out.dtype, a->mxfp8};
    GroupedJob job = {.args = a};
    job.plan = plan_blocks(backend, gemm_kernels(backend, a->x.dtype, a->weights.dtype), whole, 1,
                           workspace);
    job.runs = workspace_take(workspace, (experts + job.plan.row_blocks) * (int64_t)sizeof(Run));
    return job;
}

static Gemm grouped_block(const void *context, int64_t index) {
    const GroupedJob *job = context;
    const GroupedMatmulArgs *a = job->args;
    const Run run = job->runs[index / job->plan.col_blocks];
    const int64_t rows_each = a->weights.rows / (a->offsets.cols - 1);
    const Gemm gemm = {
        .target = {.out = rows_from(rows_of(a->out), run.first, 0),
                   .rows = run.count,
                   .cols = a->out.cols},
        .a = {indexed_rows(a->x, a->x_rows, run.first), true, a->mxfp8},
        .b = {rows_from(rows_of(a->weights), run.expert * rows_each, 0), a->transpose, a->mxfp8},
        .depth = a->x.cols,
    };
    return block_of(&job->plan, &gemm, index % job->plan.col_blocks);
}

static void grouped_task(const void *job, int64_t index, Workspace *own) {
    run_block(&((const GroupedJob *)job)->plan, grouped_block, job, index, own);
}

void cpu_grouped_matmul_size(const Backend *backend, const GroupedMatmulArgs *a,
                             Workspace *workspace) {
    plan_grouped(backend, a, workspace);
}

void cpu_grouped_matmul(const Backend *backend, const GroupedMatmulArgs *a, Workspace *workspace) {
    GroupedJob job = plan_grouped(backend, a, workspace);
    const int32_t *offsets = tensor_at(a->offsets, 0, 0);
    int64_t count = 0;
    for (int32_t e = 0; e + 1 < a->offsets.cols; e++) {
        const int64_t rows = offsets[e + 1] - offsets[e],
                      parts = ceil_div(rows, job.plan.task.rows);
        for (int64_t part = 0; part < parts; part++) {
            const int64_t first = rows * part / parts, end = rows * (part + 1) / parts;
            insert_run(job.runs, count++,
                       (Run){e, offsets[e] + (int32_t)first, (int32_t)(end - first)});
        }
    }
    job.plan.tasks = count * job.plan.col_blocks;
    parallel_tasks(backend, grouped_task, &job, job.plan.tasks, job.plan.workspaces);
}

typedef struct {
    const GroupedWeightGradArgs *args;
    Blocking plan;
    Run *runs;
} WeightGradJob;

static WeightGradJob plan_weight_grad(const Backend *backend, const GroupedWeightGradArgs *a,
                                      Workspace *workspace) {
    const int64_t experts = a->offsets.cols - 1;
    const int64_t rows = tensor_present(a->x_rows) ? a->x_rows.rows : a->x.rows;
    const GemmBounds whole = {a->dy.cols, a->x.cols, rows, a->grad.dtype, a->mxfp8};
    WeightGradJob job = {.args = a};
    job.plan = plan_blocks(backend, gemm_kernels(backend, a->dy.dtype, a->x.dtype), whole, experts,
                           workspace);
    job.runs = workspace_take(workspace, experts * (int64_t)sizeof(Run));
    return job;
}

static Gemm weight_grad_block(const void *context, int64_t index) {
    const WeightGradJob *job = context;
    const GroupedWeightGradArgs *a = job->args;
    const int64_t blocks = job->plan.row_blocks * job->plan.col_blocks;
    const Run run = job->runs[index / blocks];
    const Tensor grad = tensor_rows(a->grad, run.expert * a->dy.cols, a->dy.cols);
    const Gemm gemm = {
        .target = {rows_of(grad), a->accumulate ? rows_of(grad) : (Rows){0}, grad.rows, grad.cols},
        .a = {indexed_rows(a->dy, a->dy_rows, run.first), false, a->mxfp8},
        .b = {indexed_rows(a->x, a->x_rows, run.first), false, a->mxfp8},
        .depth = run.count,
    };
    return block_of(&job->plan, &gemm, index % blocks);
}

static void weight_grad_task(const void *context, int64_t index, Workspace *own) {
    const WeightGradJob *job = context;
    const Gemm block = weight_grad_block(job, index);
    const GemmTarget *grad = &block.target;
    if (block.depth)
        run_block(&job->plan, weight_grad_block, job, index, own);
    for (int64_t row = 0; !block.depth && !job->args->accumulate && row < grad->rows; row++)
        memset(row_start(&grad->out, row), 0, (size_t)(grad->cols * dtype_size(grad->out.dtype)));
}

void cpu_grouped_weight_grad_size(const Backend *backend, const GroupedWeightGradArgs *a,
                                  Workspace *workspace) {
    plan_weight_grad(backend, a, workspace);
}

void cpu_grouped_weight_grad(const Backend *backend, const GroupedWeightGradArgs *a,
                             Workspace *workspace) {
    WeightGradJob job = plan_weight_grad(backend, a, workspace);
    const int32_t *offsets = tensor_at(a->offsets, 0, 0);
    const int64_t experts = a->offsets.cols - 1;
    for (int32_t e = 0; e < experts; e++)
        insert_run(job.runs, e, (Run){e, offsets[e], offsets[e + 1] - offsets[e]});
    job.plan.tasks = experts * job.plan.row_blocks * job.plan.col_blocks;
    parallel_tasks(backend, weight_grad_task, &job, job.plan.tasks, job.plan.workspaces);
}
