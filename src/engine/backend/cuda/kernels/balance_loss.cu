// ---- The sequence-wise balance loss. The top-k indices are counted once, in chunks. A document's
// counts are the difference of two prefix sums, plus the partial chunks at its ends.
#include "engine/backend/cuda/kernels/router_scores.cuh"
#include "engine/backend/cuda/kernels/slots.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, BLOCK_TOKENS = 32;

// Counts the entries of an ascending column that are at most `limit`, by a warp's 32-way search.
__device__ int count_up_to(const Tensor &column, int limit) {
    int count = 0;
    for (int left = (int)column.rows; left > 0;) {
        const int step = (left + WARP - 1) / WARP, i = (lane_index() + 1) * step - 1;
        const bool within = i < left && row_of<int32_t>(column, 0)[count + i] <= limit;
        const int passed = __popc(__ballot_sync(ALL_LANES, within)) * step;
        count += passed;
        left = min(step - 1, left - passed);
    }
    return count;
}

__device__ void count_topk_indices(int *counts, const Tensor &topk_indices, const ChoiceCounts &all,
                                   int first, int end) {
    const int first_chunk = (first + all.chunk_rows - 1) / all.chunk_rows,
              end_chunk = end / all.chunk_rows;
    const bool has_chunks = first_chunk < end_chunk;
    __syncthreads();
    for (int e = thread_index(); e < all.buckets; e += THREADS)
        counts[e] =
            has_chunks ? count_before(all, e, end_chunk) - count_before(all, e, first_chunk) : 0;
    __syncthreads();
    const auto add_rows = [&](int from, int to) {
        for (int64_t i = from * topk_indices.cols + thread_index(); i < to * topk_indices.cols;
             i += THREADS)
            atomicAdd(&counts[row_of<int32_t>(topk_indices, 0)[i]], 1);
    };
    add_rows(first, has_chunks ? first_chunk * all.chunk_rows : end);
    add_rows(has_chunks ? end_chunk * all.chunk_rows : end, end);
    __syncthreads();
}

// One warp adds token t's gradient to dlogits, and returns the token's term of the loss.
__device__ float token_balance_loss(const BalanceLossArgs &a, int t, const int *counts,
                                    float length) {
    const RouterScores<float> scores(a.forward, t);
    const int experts = (int)a.dlogits.cols;
    const float load_scale = (float)experts / ((float)a.all_topk_indices.cols * length);
    float sum = 0, loss = 0;
    for (int e = lane_index(); e < experts; e += WARP) {
        const float score = scores[e];
        sum += score;
        loss = fmaf(load_scale * (float)counts[e], score, loss);
    }
    sum = warp_sum(sum) + MIN_DIVISOR;
    loss = warp_sum(loss) / sum;
    // Scaling all scores leaves the loss unchanged, so the softmax's denominator gets no gradient.
    const float factor = a.scale / (length * sum);
    for (int e = lane_index(); e < experts; e += WARP)
        row_of<float>(a.dlogits, t)[e] +=
            factor * (load_scale * (float)counts[e] - loss) * scores.derivative(scores[e]);
    return loss / length;
}

__global__ void __launch_bounds__(THREADS)
    balance_loss(const __grid_constant__ BalanceLossArgs a,
                 const __grid_constant__ BalanceWorkspace ws) {
    int *counts = reinterpret_cast<int *>(shared_memory());
    const int end = (int)min_i64((blockIdx.x + 1) * BLOCK_TOKENS, a.starts.rows);
    for (int first = (int)blockIdx.x * BLOCK_TOKENS, next; first < end; first = next) {
        const int start = row_of<int32_t>(a.starts, 0)[first];
        next = min(end, count_up_to(a.starts, start));
        const bool real = row_of<int32_t>(a.real, 0)[count_up_to(a.starts, start - 1)];
        const int length = real ? count_up_to(a.all_starts, start) - start : 0;
        if (real)
            count_topk_indices(counts, a.all_topk_indices, ws.counts, start, start + length);
        for (int t = first + warp_index(); t < next; t += WARPS) {
            const float loss = real ? token_balance_loss(a, t, counts, (float)length) : 0;
            if (lane_index() == 0)
                ws.losses[t] = loss;
        }
    }
}

__global__ void add_losses(double *total, const float *losses, int count) {
    double sum = 0;
    for (int t = thread_index(); t < count; t += THREADS)
        sum += losses[t];
    sum = block_sum(sum, shared<double[WARPS]>());
    if (thread_index() == 0)
        *total += sum;
}

} // namespace

void cuda_balance_loss(const Backend *, const BalanceLossArgs *a, Workspace *workspace) {
    const BalanceWorkspace ws = balance_workspace(a, workspace);
    const int64_t tokens = a->starts.rows;
    count_choices({{.experts = a->all_topk_indices, .experts_each = 1}, ws.counts, true});
    launch(balance_loss,
           {{ceil_div(tokens, BLOCK_TOKENS)}, THREADS, (size_t)a->dlogits.cols * sizeof(int)}, *a,
           ws);
    launch(add_losses, {{1}, THREADS, sizeof(double[WARPS])},
           reinterpret_cast<double *>(a->total.data), ws.losses, (int)tokens);
}
