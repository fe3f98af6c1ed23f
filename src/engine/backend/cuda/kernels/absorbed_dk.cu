// Computes dK for absorbed MLA. A query's contribution to a key's gradient is the sum over heads of
// dqk * queries + P * dout, where P is the attention probability and dqk is the gradient of QK^T.
// The contribution is added atomically to dkeys, or stored in the workspace to be summed later in a
// deterministic order.
#include "engine/backend/cuda/kernels/absorbed.cuh"

namespace {

// A thread block computes SLICE columns (32 per warp) for RANGE slots in one query's list of keys.
constexpr int THREADS = 192, SLICE = THREADS, RANGE = 1024, KEYS = 64, KEY_BLOCKS = KEYS / 16;
constexpr int SUBTILE_CHUNKS = 2 * WARP; // 16-byte chunks: a fragment of P, and one of dqk

// Shared memory holds one of these for every 16 heads.
struct DkShared {
    Tile<16, SLICE> operands[2]; // dout and queries
    uint4 weights[2][KEY_BLOCKS][SUBTILE_CHUNKS];
};

__device__ __forceinline__ DkShared &shared_for_head(int head) {
    return (&shared<DkShared>())[head / 16];
}

// The mma layout gives a lane four pairs of columns, 8 apart. The operands' columns are permuted so
// that those pairs become 8 adjacent columns. With `atomic` the pairs become two float4s instead,
// so that four lanes fill whole 32-byte sectors. Returns the source column for `index`.
__device__ __forceinline__ int column_at(int index, bool atomic) {
    const int pair = index / 8 % 4, lane = index / 2 % 4;
    return index / 32 * 32 +
           (atomic ? pair / 2 * 16 + lane * 4 + pair % 2 * 2 : lane * 8 + pair * 2);
}

__device__ __forceinline__ void fetch_operand(int operand, const Tensor &matrix, int64_t first_row,
                                              int heads, bool atomic) {
    const int index = thread_index() % (SLICE / 2) * 2, first = (int)blockIdx.x * SLICE,
              col = first + column_at(index, atomic), cols = (int)matrix.cols;
    if (first + index / 32 * 32 >= cols)
        return;
    const bool aligned = rows_aligned(matrix) && cols % 2 == 0;
    for (int h = thread_index() / (SLICE / 2); h < (heads + 15) / 16 * 16; h += 2) {
        uint16_t *to = &shared_for_head(h).operands[operand].at[h % 16][index];
        const bool present = h < heads && col < cols;
        const uint16_t *from = row_of<uint16_t>(matrix, first_row) + (present ? h * cols + col : 0);
        if (aligned) {
            cp_async_4(to, from, present ? 4 : 0);
        } else {
            to[0] = present ? from[0] : (uint16_t)0;
            to[1] = present && col + 1 < cols ? from[1] : (uint16_t)0;
        }
    }
}

__device__ __forceinline__ void fetch_weights(const BackwardChunk &c, int slot, int end) {
    const int chunk = thread_index() % SUBTILE_CHUNKS;
    for (int m = 0; m < KEY_BLOCKS && slot + m * 16 < end; m++) {
        const uint4 *from = static_cast<const uint4 *>(c.weights) +
                            subtile_index(c, (int)blockIdx.z, slot + m * 16, 0) * SUBTILE_CHUNKS +
                            chunk;
        for (int h = thread_index() / SUBTILE_CHUNKS * 16; h < c.heads;
             h += THREADS / SUBTILE_CHUNKS * 16)
            cp_async_16(&shared_for_head(h).weights[slot / KEYS % 2][m][chunk],
                        from + h / 16 * SUBTILE_CHUNKS, 16);
    }
    cp_async_commit();
}

__device__ __forceinline__ void multiply(Accum (&sums)[KEY_BLOCKS][2], const DkShared &heads,
                                         int operand, int stage, int keys_left) {
    const Fragment cols[2] = {load_b_kn(heads.operands[operand], 0, warp_index() * 32),
                              load_b_kn(heads.operands[operand], 0, warp_index() * 32 + 16)};
#pragma unroll
    for (int m = 0; m < KEY_BLOCKS; m++) {
        if (m * 16 >= keys_left)
            continue;
        const uint4 bits = heads.weights[stage][m][operand * WARP + lane_index()];
        const Fragment keys = {{bits.x, bits.y, bits.z, bits.w}};
        warp_mma(sums[m][0], keys, cols[0]);
        warp_mma(sums[m][1], keys, cols[1]);
    }
}

// Returns this lane's eight elements of row accum_row(i) of the two accumulators.
__device__ __forceinline__ Vec8 vec8_of(const Accum (&s)[2], int i) {
    return {{s[0].v[0][i], s[0].v[0][i + 1], s[0].v[1][i], s[0].v[1][i + 1], s[1].v[0][i],
             s[1].v[0][i + 1], s[1].v[1][i], s[1].v[1][i + 1]}};
}

__device__ __forceinline__ void atomic_add_dk(const Tensor &dkeys, int key, int first_col,
                                              const Vec8 &o) {
#pragma unroll
    for (int q = 0; q < VEC8; q += 4) {
        const int col = first_col + q * 4 + lane_index() % 4 * 4;
        float *to = row_of<float>(dkeys, key) + col;
        if (col + 4 <= dkeys.cols && is_aligned(to, 16)) {
            add_atomically(to, o.v[q], o.v[q + 1], o.v[q + 2], o.v[q + 3]);
            continue;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (col + i < dkeys.cols)
                atomicAdd(to + i, o.v[q + i]);
        }
    }
}

template <bool ATOMIC>
__global__ void __launch_bounds__(THREADS, 2)
    absorbed_dk_kernel(const __grid_constant__ AttentionBackwardArgs b,
                       const __grid_constant__ BackwardChunk c, int64_t first_query) {
    const AttentionArgs &a = b.forward;
    const int64_t query = first_query + blockIdx.z;
    const AttendedKeys attended = attended_keys(a.selection, a.causal_mask, query);
    const int heads = (int)a.logsumexp.cols, first = (int)blockIdx.y * RANGE,
              end = min(first + RANGE, attended.count),
              first_col = (int)blockIdx.x * SLICE + warp_index() * 32;
    if (first >= end)
        return;
    fetch_operand(0, b.dout, query * heads, heads, ATOMIC);
    fetch_operand(1, a.queries, query * heads, heads, ATOMIC);
    fetch_weights(c, first, end);
    for (int slot = first; slot < end; slot += KEYS) {
        cp_async_wait<0>();
        __syncthreads();
        fetch_weights(c, slot + KEYS, end);
        if (first_col >= b.dkeys.cols)
            continue;
        int keys[KEYS / 8];
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++)
            keys[i] = ATOMIC ? attended.key(slot + i * 8 + accum_row(0)) : 0;
        Accum sums[KEY_BLOCKS][2] = {};
        for (int h = 0; h < heads; h += 16) {
            if (first_col < b.dout.cols)
                multiply(sums, shared_for_head(h), 0, slot / KEYS % 2, end - slot);
            multiply(sums, shared_for_head(h), 1, slot / KEYS % 2, end - slot);
        }
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            const int own = slot + i * 8 + accum_row(0), col = first_col + lane_index() % 4 * VEC8;
            const Vec8 row = vec8_of(sums[i / 2], i % 2 * 2);
            if (ATOMIC && own < end)
                atomic_add_dk(b.dkeys, keys[i], first_col, row);
            else if (own < end && col < c.dk_partials.cols)
                *reinterpret_cast<uint4 *>(
                    row_of<uint16_t>(c.dk_partials, (int64_t)blockIdx.z * c.slots + own) + col) =
                    pack_fixed_point(row);
        }
    }
}

} // namespace

void absorbed_backward_dk(const AttentionBackwardArgs &a, const BackwardChunk &chunk,
                          int64_t first_query) {
    static_assert(ABSORBED_HEADS / 16 * sizeof(DkShared) <= MAX_SHARED_BYTES);
    const bool deterministic = tensor_present(chunk.dk_partials);
    launch(deterministic ? absorbed_dk_kernel<false> : absorbed_dk_kernel<true>,
           {{ceil_div(a.dkeys.cols, SLICE), ceil_div(chunk.slots, RANGE), chunk.queries},
            THREADS,
            (size_t)chunk.heads / 16 * sizeof(DkShared)},
           a, chunk, first_query);
    if (deterministic)
        sum_dk_partials(a.dkeys, {chunk.dk_partials, a.forward.selection, a.forward.causal_mask,
                                  first_query, chunk.queries, chunk.slots});
}
