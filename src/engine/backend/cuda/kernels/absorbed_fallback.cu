// The FP32 fallback for absorbed MLA of any width. It materializes a chunk's attention weights.
#include "engine/backend/cuda/kernels/absorbed.cuh"

namespace {

constexpr int THREADS = 64;

__device__ __forceinline__ float dot(const Tensor &heads, int64_t row, const Tensor &keys,
                                     int key) {
    float sum = 0;
    for (int64_t col = 0; col < heads.cols; col++)
        sum = fmaf(load(heads, row, col), load(keys, key, col), sum);
    return sum;
}

// Runs one warp per head and query. Writes P, and either dqk (given dout) or softmax statistics.
__global__ void compute_weights(const __grid_constant__ AttentionArgs a, const Tensor dout,
                                const FallbackChunk c, int64_t first_query) {
    const int64_t query = first_query + blockIdx.y, row = query * gridDim.x + blockIdx.x,
                  index = ((int64_t)blockIdx.y * gridDim.x + blockIdx.x) * c.slots;
    const AttendedKeys attended = attended_keys(a.selection, a.causal_mask, query);
    float *p = c.probabilities + index, largest = -INFINITY, sum = 0, delta = 0;
    for (int slot = lane_index(); slot < attended.count; slot += WARP) {
        p[slot] = a.scale * dot(a.queries, row, a.keys, attended.key(slot));
        largest = fmaxf(largest, p[slot]);
    }
    largest = warp_max(largest);
    for (int slot = lane_index(); slot < attended.count; slot += WARP)
        sum += expf(p[slot] - largest);
    sum = warp_sum(sum);
    for (int slot = lane_index(); slot < attended.count; slot += WARP)
        p[slot] = expf(p[slot] - largest) / sum;
    if (!tensor_present(dout)) {
        if (lane_index() == 0)
            store(a.logsumexp, query, blockIdx.x, largest + logf(sum));
        if (lane_index() == 0 && tensor_present(a.largest))
            store(a.largest, query, blockIdx.x, largest);
        return;
    }
    float *dqk = c.dqk + index;
    for (int slot = lane_index(); slot < attended.count; slot += WARP) {
        dqk[slot] = dot(dout, row, a.keys, attended.key(slot));
        delta = fmaf(p[slot], dqk[slot], delta);
    }
    delta = warp_sum(delta);
    for (int slot = lane_index(); slot < attended.count; slot += WARP)
        dqk[slot] = a.scale * p[slot] * (dqk[slot] - delta);
}

// Computes out = weights * keys, with one thread per output element.
__global__ void weighted_sum_of_keys(const Tensor out, const float *weights,
                                     const __grid_constant__ AttentionArgs a, int64_t slots,
                                     int64_t first_query) {
    const int64_t query = first_query + blockIdx.y, heads = a.logsumexp.cols,
                  head = grid_index() / out.cols, col = grid_index() % out.cols;
    if (head >= heads)
        return;
    const AttendedKeys attended = attended_keys(a.selection, a.causal_mask, query);
    weights += (blockIdx.y * heads + head) * slots;
    float sum = 0;
    for (int slot = 0; slot < attended.count; slot++)
        sum = fmaf(weights[slot], load(a.keys, attended.key(slot), col), sum);
    store(out, query * heads + head, col, sum);
}

// Runs one thread block per query. Its threads loop over the dK partials, 8 columns at a time.
__global__ void compute_dk_partials(const __grid_constant__ AttentionBackwardArgs b,
                                    const FallbackChunk c, int64_t first_query) {
    const AttentionArgs &a = b.forward;
    const int64_t query = first_query + blockIdx.x, heads = a.logsumexp.cols,
                  vec8s = c.dk_partials.cols / VEC8,
                  items = attended_keys(a.selection, a.causal_mask, query).count * vec8s;
    for (int64_t item = thread_index(); item < items; item += blockDim.x) {
        const int64_t slot = item / vec8s, col = item % vec8s * VEC8;
        Vec8 sum = {};
        for (int64_t head = 0; head < heads; head++) {
            const int64_t row = query * heads + head,
                          index = (blockIdx.x * heads + head) * c.slots + slot;
            const Vec8 queries = load_vec8(a.queries, row, col),
                       dout = col < b.dout.cols ? load_vec8(b.dout, row, col) : Vec8{};
            const float p = c.probabilities[index], ddot = c.dqk[index];
#pragma unroll
            for (int i = 0; i < VEC8; i++)
                sum.v[i] += fmaf(ddot, queries.v[i], p * dout.v[i]);
        }
        store_dk_partial(c.dk_partials, blockIdx.x * c.slots + slot, (int)col, sum);
    }
}

// Computes `out` for the chunk that starts at query `first`, and returns the chunk's size.
int64_t run_chunk(const AttentionArgs &a, const FallbackChunk &c, int64_t first, Tensor dout,
                  Tensor out) {
    const int64_t queries = min_i64(c.queries, a.logsumexp.rows - first), heads = a.logsumexp.cols;
    launch(compute_weights, {{heads, queries}, WARP}, a, dout, c, first);
    launch(weighted_sum_of_keys, {{ceil_div(heads * out.cols, THREADS), queries}, THREADS}, out,
           tensor_present(dout) ? c.dqk : c.probabilities, a, c.slots, first);
    return queries;
}

} // namespace

void absorbed_fallback(const AttentionArgs &a, const FallbackChunk &chunk) {
    for (int64_t first = 0; first < a.logsumexp.rows; first += chunk.queries)
        run_chunk(a, chunk, first, {}, a.out);
}

void absorbed_backward_fallback(const AttentionBackwardArgs &a, const FallbackChunk &chunk) {
    const AttentionArgs &f = a.forward;
    for (int64_t first = 0; first < f.logsumexp.rows; first += chunk.queries) {
        const int64_t queries = run_chunk(f, chunk, first, a.dout, a.dqueries);
        launch(compute_dk_partials, {{queries}, THREADS}, a, chunk, first);
        sum_dk_partials(
            a.dkeys, {chunk.dk_partials, f.selection, f.causal_mask, first, queries, chunk.slots});
    }
}
