// Compares a tensor-core matmul in each fragment layout with a scalar one. On a real GPU, this
// shows whether the emulator follows the PTX manual correctly.
#include "cuda/support/gpus.h"
#include "cuda/support/tile_matmul.h"
#include "support/check.h"

enum { N = 16 };

static Tensor small_integers(Device *gpu, float values[N][N], uint64_t *counter) {
    uint16_t narrow[N * N];
    for (int i = 0; i < N * N; i++)
        narrow[i] = bf16_from_f32(values[i / N][i % N] = (float)draw(counter, -4, 4));
    const Tensor tensor = saved_tensor(gpu, "operand", DTYPE_BF16, N, N);
    device_write(gpu, tensor, narrow);
    return tensor;
}

static void fragments_multiply_in_every_layout(void **state) {
    Device gpu = gpu_open(1 << 20);
    uint64_t counter = 0;
    for (int layout = 0; layout < 4; layout++) {
        float a[N][N], b[N][N], out[2][N][N];
        const Tensor outs = saved_tensor(&gpu, "outs", DTYPE_F32, 2 * N, N);
        MatmulArgs args = {tensor_rows(outs, 0, N), .transpose_a = layout & 1,
                           .transpose_b = layout & 2};
        args.a = small_integers(&gpu, a, &counter);
        args.b = small_integers(&gpu, b, &counter);
        gpu_tile_matmul(&args, tensor_rows(outs, N, N));
        device_read(&gpu, out, outs);
        for (int i = 0; i < N * N; i++) {
            const int m = i / N, n = i % N;
            double sum = 0;
            for (int k = 0; k < N; k++)
                sum +=
                    (args.transpose_a ? a[k][m] : a[m][k]) * (args.transpose_b ? b[n][k] : b[k][n]);
            assert_near(out[0][m][n], sum, 0);
            assert_near(out[1][m][n], sum, 0);
        }
    }
    device_close(&gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(fragments_multiply_in_every_layout)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
