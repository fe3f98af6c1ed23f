// The keys' gradient in the latent space. A query's row for a key is the sum over all its heads of
// ddots * queries + p * dout. Rows go to the workspace, or in any order straight to dkeys.
#include "engine/backend/cuda/kernels/absorbed.cuh"
#include "engine/backend/cuda/kernels/key_rows.cuh"

namespace {

// A block takes a range of a query's slots and a slice of the columns. A warp has 32 of those.
constexpr int THREADS = 192, SLICE = THREADS, RANGE = 1024, KEYS = 64, KEY_BLOCKS = KEYS / 16;
constexpr int PATCH_CHUNKS = 2 * WARP; // of weights: a fragment of p, and one of ddots

// Shared memory has one of these for each 16 heads.
struct Heads {
    Tile<16, SLICE> factors[2]; // dout and queries
    uint4 weights[2][KEY_BLOCKS][PATCH_CHUNKS];
};

__device__ __forceinline__ Heads &heads_from(int head) {
    return (&shared<Heads>())[head / 16];
}

// A lane gets four pairs of a warp's 32 columns, which the tensor cores take 8 apart. The factors'
// columns are rearranged to make them an octet for a row; or for atomics two quads, such that four
// lanes fill whole sectors. This is the column that stands at `place`.
__device__ __forceinline__ int column_at(int place, bool atomic) {
    const int pair = place / 8 % 4, lane = place / 2 % 4;
    return place / 32 * 32 +
           (atomic ? pair / 2 * 16 + lane * 4 + pair % 2 * 2 : lane * 8 + pair * 2);
}

__device__ __forceinline__ void fetch_factor(int factor, const Tensor &matrix, int64_t first_row,
                                             int heads, bool atomic) {
    const int place = thread_index() % (SLICE / 2) * 2, first = (int)blockIdx.x * SLICE,
              col = first + column_at(place, atomic), cols = (int)matrix.cols;
    if (first + place / 32 * 32 >= cols)
        return;
    const bool aligned = rows_aligned(matrix) && cols % 2 == 0;
    for (int h = thread_index() / (SLICE / 2); h < (heads + 15) / 16 * 16; h += 2) {
        uint16_t *to = &heads_from(h).factors[factor].at[h % 16][place];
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
    const int chunk = thread_index() % PATCH_CHUNKS;
    for (int m = 0; m < KEY_BLOCKS && slot + m * 16 < end; m++) {
        const uint4 *from = static_cast<const uint4 *>(c.weights) +
                            patch_of(c, (int)blockIdx.z, slot + m * 16, 0) * PATCH_CHUNKS + chunk;
        for (int h = thread_index() / PATCH_CHUNKS * 16; h < c.heads;
             h += THREADS / PATCH_CHUNKS * 16)
            cp_async_16(&heads_from(h).weights[slot / KEYS % 2][m][chunk],
                        from + h / 16 * PATCH_CHUNKS, 16);
    }
    cp_async_commit();
}

__device__ __forceinline__ void multiply(Sums (&sums)[KEY_BLOCKS][2], const Heads &heads,
                                         int factor, int stage, int keys_left) {
    const Fragment cols[2] = {right_from_kn(heads.factors[factor], 0, warp_index() * 32),
                              right_from_kn(heads.factors[factor], 0, warp_index() * 32 + 16)};
#pragma unroll
    for (int m = 0; m < KEY_BLOCKS; m++) {
        if (m * 16 >= keys_left)
            continue;
        const uint4 bits = heads.weights[stage][m][factor * WARP + lane_index()];
        const Fragment keys = {{bits.x, bits.y, bits.z, bits.w}};
        multiply_add(sums[m][0], keys, cols[0]);
        multiply_add(sums[m][1], keys, cols[1]);
    }
}

// What this lane has of the patches' row sum_row(i).
__device__ __forceinline__ Vec8 vec8_of(const Sums (&s)[2], int i) {
    return {{s[0].v[0][i], s[0].v[0][i + 1], s[0].v[1][i], s[0].v[1][i + 1], s[1].v[0][i],
             s[1].v[0][i + 1], s[1].v[1][i], s[1].v[1][i + 1]}};
}

__device__ __forceinline__ void add_quads(const Tensor &dkeys, int key, int first_col,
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
    find_key_rows(const __grid_constant__ AttentionBackwardArgs b,
                  const __grid_constant__ BackwardChunk c, int64_t first_query) {
    const AttentionArgs &a = b.forward;
    const int64_t query = first_query + blockIdx.z;
    const Attended attended = attended_by(a.selection, a.causal_mask, query);
    const int heads = (int)a.logsumexp.cols, first = (int)blockIdx.y * RANGE,
              end = min(first + RANGE, attended.count),
              first_col = (int)blockIdx.x * SLICE + warp_index() * 32;
    if (first >= end)
        return;
    fetch_factor(0, b.dout, query * heads, heads, ATOMIC);
    fetch_factor(1, a.queries, query * heads, heads, ATOMIC);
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
            keys[i] = ATOMIC ? attended.key(slot + i * 8 + sum_row(0)) : 0;
        Sums sums[KEY_BLOCKS][2] = {};
        for (int h = 0; h < heads; h += 16) {
            if (first_col < b.dout.cols)
                multiply(sums, heads_from(h), 0, slot / KEYS % 2, end - slot);
            multiply(sums, heads_from(h), 1, slot / KEYS % 2, end - slot);
        }
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            const int own = slot + i * 8 + sum_row(0), col = first_col + lane_index() % 4 * VEC8;
            const Vec8 row = vec8_of(sums[i / 2], i % 2 * 2);
            if (ATOMIC && own < end)
                add_quads(b.dkeys, keys[i], first_col, row);
            else if (own < end && col < c.key_rows.cols)
                *reinterpret_cast<uint4 *>(
                    row_of<uint16_t>(c.key_rows, (int64_t)blockIdx.z * c.slots + own) + col) =
                    pack_fixed_point(row);
        }
    }
}

} // namespace

void add_key_gradients(const AttentionBackwardArgs &a, const BackwardChunk &chunk,
                       int64_t first_query) {
    static_assert(ABSORBED_HEADS / 16 * sizeof(Heads) <= MAX_SHARED_BYTES);
    const bool repeats = tensor_present(chunk.key_rows);
    launch(repeats ? find_key_rows<false> : find_key_rows<true>,
           {{ceil_div(a.dkeys.cols, SLICE), ceil_div(chunk.slots, RANGE), chunk.queries},
            THREADS,
            (size_t)chunk.heads / 16 * sizeof(Heads)},
           a, chunk, first_query);
    if (repeats)
        sum_by_key(a.dkeys, {chunk.key_rows, a.forward.selection, a.forward.causal_mask,
                             first_query, chunk.queries, chunk.slots});
}
