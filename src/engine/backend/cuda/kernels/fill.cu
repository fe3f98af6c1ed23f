#include "engine/backend/cuda/kernels/elements.cuh"

namespace {

constexpr int THREADS = 256, CHUNK = 16;

// Runs one thread per 16 bytes of a row. `pattern` repeats every four bytes.
__global__ void fill_bytes(char *out, int64_t rows, int64_t row_bytes, int64_t stride_bytes,
                           uint32_t pattern) {
    const int64_t chunks = ceil_div(row_bytes, CHUNK), row = grid_index() / chunks,
                  first = grid_index() % chunks * CHUNK;
    if (row >= rows)
        return;
    char *at = out + row * stride_bytes + first;
    if (first + CHUNK <= row_bytes && is_aligned(at, CHUNK)) {
        *reinterpret_cast<uint4 *>(at) = make_uint4(pattern, pattern, pattern, pattern);
        return;
    }
    for (int i = 0; i < CHUNK && first + i < row_bytes; i++)
        at[i] = (char)(pattern >> i % 4 * 8);
}

} // namespace

void cuda_fill(const Backend *, const FillArgs *a, Workspace *) {
    const Tensor out = a->out;
    const int64_t size = dtype_size(out.dtype), rows = tensor_contiguous(out) ? 1 : out.rows,
                  row_bytes = rows ? tensor_bytes(out) / rows : 0;
    const uint32_t pattern =
        out.dtype == DTYPE_BF16 ? bf16_from_f32(a->value) * 0x10001U : f32_bits(a->value);
    launch(fill_bytes, {{ceil_div(rows * ceil_div(row_bytes, CHUNK), THREADS)}, THREADS}, out.data,
           rows, row_bytes, out.stride * size, pattern);
}
