// Sparse attention. A token's heads share its selected keys, so each token is a few small matrix
// products, heads by keys, whose packing gathers those keys.
#include "backend/cpu/gemm.h"
#include "backend/cpu/internal.h"

enum { TASK_TOKENS = 4, CHUNK_TOKENS_PER_THREAD = 32 };

typedef struct {
    const SparseAttentionArgs *args;
    const GemmKernels *gemm;
    const AttentionKernels *kernels;
    int64_t heads, rank, width, top_k;
} Attention;

static Attention attention_of(const Backend *backend, const SparseAttentionArgs *a) {
    return (Attention){
        .args = a,
        .gemm = gemm_kernels(backend, a->queries.dtype, a->keys.dtype),
        .kernels = kernels_of(backend)->attention,
        .heads = a->logsumexp.cols,
        .rank = a->out.cols / a->logsumexp.cols,
        .width = a->keys.cols,
        .top_k = a->selection.cols,
    };
}

// Token t's row of a [T, H * w] tensor as [H, w].
static Tensor heads_of(Tensor all, int64_t t, int64_t width) {
    return tensor_reshape(tensor_rows(all, t, 1), width);
}

// How many of token t's selected keys come before `key`.
static int64_t count_before(Tensor selection, int64_t t, int64_t key) {
    const int32_t *selected = tensor_at(selection, t, 0);
    int64_t low = 0, high = selection.cols;
    while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (selected[middle] >= 0 && selected[middle] < key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static Rows selected_rows(Tensor all, Tensor selection, int64_t t) {
    Rows rows = rows_of(all);
    rows.index = tensor_at(selection, t, 0);
    return rows;
}

// out[:, :count] = x * keys^T
static void dot_keys(Tensor out, Tensor x, Rows keys, int64_t count, const GemmSpace *space) {
    gemm_run(&(Gemm){.target = {.out = rows_of(out), .rows = x.rows, .cols = count},
                     .a = {rows_of(x), true},
                     .b = {keys, true},
                     .depth = x.cols},
             space);
}

// out = weights[:, :count] * keys, in as many columns as out has
static void mix_keys(Tensor out, Tensor weights, Rows keys, int64_t count, const GemmSpace *space) {
    gemm_run(&(Gemm){.target = {.out = rows_of(out), .rows = out.rows, .cols = out.cols},
                     .a = {rows_of(weights), true},
                     .b = {keys, false},
                     .depth = count},
             space);
}

// Serves both kinds of product above, with up to `rows` rows.
static GemmSpace take_gemm_space(const Attention *at, int64_t rows, Workspace *workspace) {
    const int64_t side = max_i64(at->top_k, at->width);
    return gemm_take_space(at->gemm, (GemmBounds){rows, side, side, at->args->out.dtype},
                           workspace);
}

// ---- Forward

typedef struct {
    GemmSpace gemm;
    Tensor logits, probabilities; // [H, top-k]
} ForwardSpace;

static ForwardSpace take_forward_space(const Attention *at, Workspace *workspace) {
    ForwardSpace space;
    space.gemm = take_gemm_space(at, at->heads, workspace);
    space.logits = workspace_tensor(workspace, DTYPE_F32, at->heads, round_up(at->top_k, 32));
    space.probabilities =
        workspace_tensor(workspace, at->args->keys.dtype, at->heads, space.logits.cols);
    return space;
}

static void forward_task(const void *context, int64_t index, Workspace *own) {
    const Attention *at = context;
    const SparseAttentionArgs *a = at->args;
    const ForwardSpace space = take_forward_space(at, own);
    for (int64_t t = index * TASK_TOKENS; t < min_i64((index + 1) * TASK_TOKENS, a->keys.rows);
         t++) {
        const Rows keys = selected_rows(a->keys, a->selection, t);
        const int64_t count = count_before(a->selection, t, a->keys.rows);
        float *logsumexp = tensor_at(a->logsumexp, t, 0);
        dot_keys(space.logits, heads_of(a->queries, t, at->width), keys, count, &space.gemm);
        for (int64_t h = 0; h < at->heads; h++)
            logsumexp[h] = at->kernels->softmax(tensor_at(space.probabilities, h, 0),
                                                space.probabilities.dtype,
                                                tensor_at(space.logits, h, 0), count, a->scale);
        mix_keys(heads_of(a->out, t, at->rank), space.probabilities, keys, count, &space.gemm);
    }
}

static ThreadWorkspaces plan_forward(const Backend *backend, const Attention *at,
                                     Workspace *workspace) {
    Workspace one = {0};
    take_forward_space(at, &one);
    return take_thread_workspaces(backend, workspace, one);
}

void cpu_sparse_attention_size(const Backend *backend, const SparseAttentionArgs *a,
                               Workspace *workspace) {
    const Attention at = attention_of(backend, a);
    plan_forward(backend, &at, workspace);
}

void cpu_sparse_attention(const Backend *backend, const SparseAttentionArgs *a,
                          Workspace *workspace) {
    const Attention at = attention_of(backend, a);
    parallel_tasks(backend, forward_task, &at, ceil_div(a->keys.rows, TASK_TOKENS),
                   plan_forward(backend, &at, workspace));
}

// ---- Backward
//
// Many tokens add to one key's gradient. To need neither atomics nor a copy for each thread, a
// chunk of tokens goes through two phases. First threads take tokens, and find
//
//     factors = [queries; dout, zero-padded]  [2H, W]      weights = [dlogits; probabilities]  [2H,
//     top-k]
//
// Then threads take ranges of keys, and add weights^T * factors token by token, in order.

typedef struct {
    Attention at;
    const SparseAttentionBackwardArgs *args;
    int64_t chunk_tokens, key_ranges;
    Tensor factors, weights; // 2H rows for each token of the chunk
    ThreadWorkspaces workspaces;
    int64_t first, end; // the current chunk
} BackwardJob;

static Tensor stack_of(const BackwardJob *job, Tensor stacks, int64_t t) {
    return tensor_rows(stacks, (t - job->first) * 2 * job->at.heads, 2 * job->at.heads);
}

typedef struct {
    GemmSpace gemm;
    Tensor dots; // F32 [2H, top-k]: the logits, then the probabilities' gradients
} TokenSpace;

static TokenSpace take_token_space(const Attention *at, Workspace *workspace) {
    TokenSpace space;
    space.gemm = take_gemm_space(at, 2 * at->heads, workspace);
    space.dots = workspace_tensor(workspace, DTYPE_F32, 2 * at->heads, round_up(at->top_k, 32));
    return space;
}

static void stack_factors(const BackwardJob *job, Tensor factors, int64_t t) {
    const Attention *at = &job->at;
    const Tensor queries = heads_of(at->args->queries, t, at->width),
                 dout = heads_of(job->args->dout, t, at->rank);
    const size_t size = (size_t)dtype_size(factors.dtype);
    memcpy(factors.data, queries.data, (size_t)tensor_bytes(queries));
    for (int64_t h = 0; h < at->heads; h++) {
        memcpy(tensor_at(factors, at->heads + h, 0), tensor_at(dout, h, 0),
               (size_t)at->rank * size);
        memset(tensor_at(factors, at->heads + h, at->rank), 0,
               (size_t)(at->width - at->rank) * size);
    }
}

static void token_task(const void *context, int64_t index, Workspace *own) {
    const BackwardJob *job = context;
    const Attention *at = &job->at;
    const SparseAttentionArgs *f = at->args;
    const TokenSpace space = take_token_space(at, own);
    const int64_t t = job->first + index, count = count_before(f->selection, t, f->keys.rows);
    const Tensor factors = stack_of(job, job->factors, t), weights = stack_of(job, job->weights, t);
    const Rows keys = selected_rows(f->keys, f->selection, t);
    const float *logsumexp = tensor_at(f->logsumexp, t, 0);

    stack_factors(job, factors, t);
    dot_keys(space.dots, factors, keys, count, &space.gemm);
    for (int64_t h = 0; h < at->heads; h++)
        at->kernels->softmax_backward(
            tensor_at(weights, h, 0), tensor_at(weights, at->heads + h, 0), weights.dtype,
            tensor_at(space.dots, h, 0), tensor_at(space.dots, at->heads + h, 0), count, f->scale,
            logsumexp[h]);
    mix_keys(heads_of(job->args->dqueries, t, at->width), weights, keys, count, &space.gemm);
}

static GemmSpace take_key_space(const Attention *at, Workspace *workspace) {
    return gemm_take_space(at->gemm, (GemmBounds){at->top_k, at->width, 2 * at->heads, DTYPE_F32},
                           workspace);
}

// Neighbouring tokens select much alike, so one token's keys cut the work into nearly equal parts.
static int64_t range_start(const BackwardJob *job, int64_t range) {
    const Tensor selection = job->at.args->selection;
    if (range == 0 || range == job->key_ranges)
        return range == 0 ? 0 : selection.rows;
    const int64_t t = (job->first + job->end) / 2,
                  count = count_before(selection, t, selection.rows);
    return *(int32_t *)tensor_at(selection, t, count * range / job->key_ranges);
}

static void key_task(const void *context, int64_t range, Workspace *own) {
    const BackwardJob *job = context;
    const Tensor selection = job->at.args->selection;
    const GemmSpace space = take_key_space(&job->at, own);
    const int64_t first_key = range_start(job, range), end_key = range_start(job, range + 1);
    for (int64_t t = job->first; t < job->end; t++) {
        const int64_t first = count_before(selection, t, first_key),
                      end = count_before(selection, t, end_key);
        if (first == end)
            continue;
        const Rows dkeys = rows_from(selected_rows(job->args->dkeys, selection, t), first, 0);
        gemm_run(&(Gemm){.target = {dkeys, dkeys, end - first, job->at.width},
                         .a = {rows_from(rows_of(stack_of(job, job->weights, t)), 0, first), false},
                         .b = {rows_of(stack_of(job, job->factors, t)), false},
                         .depth = 2 * job->at.heads},
                 &space);
    }
}

static BackwardJob plan_backward(const Backend *backend, const SparseAttentionBackwardArgs *a,
                                 Workspace *workspace) {
    BackwardJob job = {.at = attention_of(backend, &a->forward), .args = a};
    job.chunk_tokens =
        min_i64((int64_t)CHUNK_TOKENS_PER_THREAD * backend->threads, a->forward.seq_len);
    job.key_ranges = min_i64(backend->threads, ceil_div(job.at.top_k, job.at.gemm->tile_rows));
    const int64_t rows = job.chunk_tokens * 2 * job.at.heads;
    job.factors = workspace_tensor(workspace, a->dout.dtype, rows, job.at.width);
    job.weights = workspace_tensor(workspace, a->dout.dtype, rows, round_up(job.at.top_k, 32));

    Workspace for_tokens = {0}, for_keys = {0};
    take_token_space(&job.at, &for_tokens);
    take_key_space(&job.at, &for_keys);
    job.workspaces = take_thread_workspaces(
        backend, workspace, for_tokens.used > for_keys.used ? for_tokens : for_keys);
    return job;
}

void cpu_sparse_attention_backward_size(const Backend *backend,
                                        const SparseAttentionBackwardArgs *a,
                                        Workspace *workspace) {
    plan_backward(backend, a, workspace);
}

void cpu_sparse_attention_backward(const Backend *backend, const SparseAttentionBackwardArgs *a,
                                   Workspace *workspace) {
    BackwardJob job = plan_backward(backend, a, workspace);
    const int64_t seq_len = a->forward.seq_len;
    cpu_fill(backend, &(FillArgs){.out = a->dkeys}, workspace);
    for (; job.end < a->dkeys.rows; job.first = job.end) {
        job.end = min_i64(job.first + job.chunk_tokens, round_up(job.first + 1, seq_len));
        parallel_tasks(backend, token_task, &job, job.end - job.first, job.workspaces);
        parallel_tasks(backend, key_task, &job, job.key_ranges, job.workspaces);
    }
}
