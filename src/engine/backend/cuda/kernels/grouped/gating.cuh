// ---- SwiGLU epilogues. They first round the GEMM's output to BF16, as the unfused ops would.
#pragma once

#include "engine/backend/cuda/kernels/grouped/tasks.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"
#include "engine/backend/cuda/kernels/swiglu.cuh"
#include "engine/backend/cuda/kernels/vec8.cuh"

// Returns one of `parts` equal column ranges of a BF16 tensor, with a compile-time dtype.
__device__ __forceinline__ Tensor bf16_part(const Tensor &t, int part, int parts) {
    const int64_t cols = t.cols / parts;
    return {t.data + 2 * part * cols, DTYPE_BF16, t.rows, cols, t.stride};
}

__device__ __forceinline__ Vec8 rounded_sums(const float *sums) {
    const float4 a = reinterpret_cast<const float4 *>(sums)[0],
                 b = reinterpret_cast<const float4 *>(sums)[1];
    return unpack_vec8(pack_vec8({{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}}));
}

__device__ __forceinline__ float scale_of(const Tensor &scale, int64_t row) {
    return tensor_present(scale) ? row_of<float>(scale, 0)[row] : 1;
}

// The left half of the tile holds gate columns, and the right half the matching up columns.
template <typename P>
__device__ __forceinline__ void swiglu_epilogue(const SwigluArgs &a, const GemmTile &tile,
                                                const typename P::Shared &s) {
    constexpr int HALF = P::COLS / 2, ACROSS = HALF / VEC8, EACH = P::ROWS * ACROSS / P::THREADS;
    const int c = thread_index() % ACROSS * VEC8, top = thread_index() / ACROSS * EACH,
              col = tile.out_col + c, end = c < tile.cols ? min(top + EACH, tile.rows) : 0;
#pragma unroll 1
    for (int r = top; r < end; r++) {
        const int64_t row = tile.out_row + r;
        const float scale = scale_of(a.scale, row);
        const Vec8 gates = rounded_sums(&s.sums[r][c]), ups = rounded_sums(&s.sums[r][HALF + c]);
        store_vec8(bf16_part(a.gate_up, 0, 2), row, col, gates);
        store_vec8(bf16_part(a.gate_up, 1, 2), row, col, ups);
        store_vec8(bf16_part(a.out, 0, 1), row, col, swiglu(gates, ups, scale));
    }
}

// The tile holds the gradient of SwiGLU's output. Each warp takes a few rows at a time, and writes
// each row's partial sum of dscale to this tile's column of `dscale_parts`.
template <typename P>
__device__ __forceinline__ void dswiglu_epilogue(const Gating &g, const Tensor &dscale_parts,
                                                 const GemmTile &tile,
                                                 const typename P::Shared &s) {
    static_assert(P::COLS == WARP * VEC8);
    constexpr int AT_ONCE = 4;
    const SwigluBackwardArgs &a = g.backward;
    const int c = lane_index() * VEC8, col = tile.out_col + c;
#pragma unroll 1
    for (int top = warp_index() * AT_ONCE; top < tile.rows; top += P::THREADS / WARP * AT_ONCE) {
        uint4 gate_bits[AT_ONCE], up_bits[AT_ONCE];
        float scales[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int64_t row = tile.out_row + min(top + i, tile.rows - 1);
            gate_bits[i] = fetch(bf16_part(a.gate_up, 0, 2), row, col).low;
            up_bits[i] = fetch(bf16_part(a.gate_up, 1, 2), row, col).low;
            scales[i] = scale_of(a.scale, row);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int64_t row = tile.out_row + top + i;
            float dscale = 0;
            if (top + i < tile.rows && c < tile.cols) {
                Vec8 gates = unpack_vec8(gate_bits[i]), ups = unpack_vec8(up_bits[i]);
                if (tensor_present(g.after.out))
                    store_vec8(bf16_part(g.after.out, 0, 1), row, col,
                               swiglu(gates, ups, scales[i]));
                dscale = to_swiglu_gradients(gates, ups, scales[i],
                                             rounded_sums(&s.sums[top + i][c]), 0);
                store_vec8(bf16_part(a.dgate_up, 0, 2), row, col, gates);
                store_vec8(bf16_part(a.dgate_up, 1, 2), row, col, ups);
            }
            dscale = warp_sum(dscale);
            if (tensor_present(dscale_parts) && top + i < tile.rows && lane_index() == 0)
                row_of<float>(dscale_parts, row)[tile.out_col / P::COLS] = dscale;
        }
    }
}
