// Quantising the experts' factors. One pass gathers rows, applies SwiGLU and pads each group.
#include "engine/backend/cuda/grouped.h"
#include "engine/backend/cuda/kernels/grouped/groups.cuh"
#include "engine/backend/cuda/kernels/mxfp8.cuh"
#include "engine/backend/cuda/kernels/swiglu.cuh"

namespace {

struct Job {
    Quantized out;
    GroupedFactor factor; // if it is gated, its values are only the gates
    Tensor ups;
};

__device__ __forceinline__ Group own_group(const GroupedFactor &f, int strip) {
    if (!f.rows_each)
        return group_of_strip<PACKED_TILE>(f.offsets, strip);
    const int rows = (int)f.rows_each, strips = (rows + PACKED_TILE - 1) / PACKED_TILE,
              e = strip / strips;
    const int32_t *offsets = row_of<int32_t>(f.offsets, 0);
    return {e, e * rows, offsets && offsets[e] == offsets[e + 1] ? 0 : rows, e * strips};
}

// The patch's values as their codes would decode, each in its own place.
template <bool DOWN>
__device__ __forceinline__ void write_rounded(const Tensor &out, const MxPatch<DOWN> &patch,
                                              int first_row, int end_row, int first_col) {
    Vec8 runs[VEC8];
#pragma unroll
    for (int i = 0; i < VEC8; i++) {
        const Vec8 run = patch.run(i);
        const int scale = mx_block_scale(run);
        runs[i] = mx_decode(mx_encode(run, scale), scale);
    }
    const int row = first_row + (DOWN ? patch.at : patch.lane),
              col = first_col + (DOWN ? patch.lane : patch.at);
#pragma unroll
    for (int i = 0; i < VEC8; i++) {
        Vec8 values;
#pragma unroll
        for (int j = 0; j < VEC8; j++)
            values.v[j] = DOWN ? runs[j].v[i] : runs[i].v[j];
        if (row + i < end_row && col < out.cols) // rows are padded to whole runs
            *reinterpret_cast<uint4 *>(row_of<uint16_t>(out, row + i) + col) = pack_vec8(values);
    }
}

// A block for each tile of each strip.
template <bool DOWN, bool GATED>
__global__ void __launch_bounds__(MX_TILE_THREADS) quantize_tile(const __grid_constant__ Job job) {
    const GroupedFactor &f = job.factor;
    const int across = (int)ceil_div(f.values.cols, PACKED_TILE), strip = (int)blockIdx.x / across,
              col = (int)blockIdx.x % across * PACKED_TILE;
    const Group group = own_group(f, strip);
    const int top = (strip - group.first_strip) * PACKED_TILE, first = group.first_row + top,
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
        const Vec8 ups = unpack_vec8(load_bf16_bits(job.ups, row, col + c));
        const float scale = scales && row >= 0 ? scales[row] : 1;
        return pack_vec8(swiglu(unpack_vec8(bits), ups, scale));
    };
    const MxPatch<DOWN> patch(load);
    if (tensor_present(job.out.rounded))
        write_rounded(job.out.rounded, patch, first, end, col);
    else
        pack_tile(packed_group(job.out.packed, group.first_strip, group.rows, f.values.cols, DOWN),
                  DOWN ? col : top, DOWN ? top : col, patch);
}

} // namespace

void quantize_groups(Quantized out, const GroupedFactor *f) {
    if (!f->rows)
        return;
    REQUIRE(!f->gated || !f->down);
    const int64_t cols = f->values.cols / (f->gated ? 2 : 1),
                  strips = f->rows_each
                               ? f->rows / f->rows_each * ceil_div(f->rows_each, PACKED_TILE)
                               : first_strip(f->rows, f->offsets.cols - 1, PACKED_TILE);
    Job job = {out, *f, tensor_cols(f->values, f->values.cols - cols, cols)};
    job.factor.values.cols = cols;
    launch(f->down    ? quantize_tile<true, false>
           : f->gated ? quantize_tile<false, true>
                      : quantize_tile<false, false>,
           {{strips * ceil_div(cols, PACKED_TILE)}, MX_TILE_THREADS}, job);
}
