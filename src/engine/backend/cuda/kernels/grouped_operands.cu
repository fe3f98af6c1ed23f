// Quantizes the operands of grouped GEMMs. One pass gathers rows, applies SwiGLU and pads groups.
#include "engine/backend/cuda/kernels/grouped/scheduler.cuh"
#include "engine/backend/cuda/kernels/mxfp8.cuh"
#include "engine/backend/cuda/kernels/swiglu.cuh"

namespace {

struct QuantizeParams {
    QuantizedOperand out;
    GroupedOperand operand; // with `gated`, its `values` has only SwiGLU's gate columns
    Tensor ups;             // with `gated`, SwiGLU's up columns
};

__device__ __forceinline__ ExpertGroup group_of_block(const GroupedOperand &f, int row_tile) {
    if (!f.group_rows)
        return group_of_row_tile<PACKED_TILE>(f.offsets, row_tile);
    const int rows = (int)f.group_rows, row_tiles = (rows + PACKED_TILE - 1) / PACKED_TILE,
              e = row_tile / row_tiles;
    const int32_t *offsets = row_of<int32_t>(f.offsets, 0);
    return {e, e * rows, offsets && offsets[e] == offsets[e + 1] ? 0 : rows, e * row_tiles};
}

// Quantizes and dequantizes the subtile, and stores it in the layout of the source.
template <bool COLWISE>
__device__ __forceinline__ void write_dequantized(const Tensor &out,
                                                  const MxSubtile<COLWISE> &subtile, int first_row,
                                                  int end_row, int first_col) {
    Vec8 vecs[VEC8];
#pragma unroll
    for (int i = 0; i < VEC8; i++) {
        const Vec8 vec = subtile.vec(i);
        const int scale = mx_block_scale(vec);
        vecs[i] = mx_decode(mx_encode(vec, scale), scale);
    }
    const int row = first_row + (COLWISE ? subtile.k : subtile.outer),
              col = first_col + (COLWISE ? subtile.outer : subtile.k);
#pragma unroll
    for (int i = 0; i < VEC8; i++) {
        Vec8 values;
#pragma unroll
        for (int j = 0; j < VEC8; j++)
            values.v[j] = COLWISE ? vecs[j].v[i] : vecs[i].v[j];
        if (row + i < end_row && col < out.cols) // rows are padded to whole Vec8s
            *reinterpret_cast<uint4 *>(row_of<uint16_t>(out, row + i) + col) = pack_vec8(values);
    }
}

// Runs one thread block per 128 x 128 tile of each group.
template <bool COLWISE, bool GATED>
__global__ void __launch_bounds__(MX_TILE_THREADS)
    quantize_tile(const __grid_constant__ QuantizeParams params) {
    const GroupedOperand &f = params.operand;
    const int across = (int)ceil_div(f.values.cols, PACKED_TILE),
              row_tile = (int)blockIdx.x / across, col = (int)blockIdx.x % across * PACKED_TILE;
    const ExpertGroup group = group_of_block(f, row_tile);
    const int top = (row_tile - group.first_row_tile) * PACKED_TILE, first = group.first_row + top,
              end = group.first_row + group.rows;
    if (first >= end)
        return;
    const int32_t *index = row_of<int32_t>(f.index, 0);
    const float *scales = row_of<float>(f.gate_scale, 0);
    const auto load = [&](int r, int c) {
        const int row = first + r >= end ? -1 : index ? index[first + r] : first + r;
        const uint4 bits = load_bf16_bits(f.values, row, col + c);
        if (!GATED)
            return bits;
        const Vec8 ups = unpack_vec8(load_bf16_bits(params.ups, row, col + c));
        const float scale = scales && row >= 0 ? scales[row] : 1;
        return pack_vec8(swiglu(unpack_vec8(bits), ups, scale));
    };
    const MxSubtile<COLWISE> subtile(load);
    if (tensor_present(params.out.dequantized))
        write_dequantized(params.out.dequantized, subtile, first, end, col);
    else
        pack_tile(packed_group(params.out.packed, group.first_row_tile, group.rows, f.values.cols,
                               COLWISE),
                  COLWISE ? col : top, COLWISE ? top : col, subtile);
}

} // namespace

void quantize_groups(QuantizedOperand out, const GroupedOperand *f) {
    if (!f->rows)
        return;
    REQUIRE(!f->gated || !f->colwise);
    const int64_t cols = f->values.cols / (f->gated ? 2 : 1),
                  row_tiles = f->group_rows
                                  ? f->rows / f->group_rows * ceil_div(f->group_rows, PACKED_TILE)
                                  : first_row_tile(f->rows, f->offsets.cols - 1, PACKED_TILE);
    QuantizeParams params = {out, *f, tensor_cols(f->values, f->values.cols - cols, cols)};
    params.operand.values.cols = cols;
    launch(f->colwise ? quantize_tile<true, false>
           : f->gated ? quantize_tile<false, true>
                      : quantize_tile<false, false>,
           {{row_tiles * ceil_div(cols, PACKED_TILE)}, MX_TILE_THREADS}, params);
}
