// Measures the GPU's roofline: FLOP/s from a square GEMM of random operands, and bandwidth from an
// elementwise op. The matrices grow until one call is long enough to time, or to MAX_SIDE.
#include <math.h>

#include "base/host.h"
#include "engine/backend/cuda/gpu.h"
#include "engine/backend/device.h"

enum { MAX_SIDE = 8192, MAX_BYTES = 1 << 30 };

// Returns the FLOP/s of `gemm`, or the bytes per second of `blend` if `gemm` is NULL. The number of
// calls doubles until they take `min_seconds`.
static double rate_of(Device *device, const MatmulArgs *gemm, const BlendArgs *blend,
                      double min_seconds, int *calls) {
    const OpCost cost = gemm ? matmul_cost(gemm) : blend_cost(blend);
    for (*calls = 1;; *calls *= 2) {
        device_synchronize(device);
        const double start = monotonic_seconds();
        for (int i = 0; i < *calls; i++) {
            if (gemm)
                op_matmul(device, gemm);
            else
                op_blend(device, blend);
        }
        device_synchronize(device);
        const double seconds = monotonic_seconds() - start;
        if (seconds >= min_seconds)
            return *calls * (gemm ? cost.flops : cost.bytes) / seconds;
    }
}

static Tensor random_square(Device *device, Dtype dtype, int64_t side) {
    const Tensor square = scratch_tensor(device, "roofline", dtype, side, side);
    op_fill_normal(device, &(FillNormalArgs){.out = square, .scale = 1});
    return square;
}

static double best_rate(Device *device, Dtype dtype, bool use_gemm, double min_seconds) {
    double best = 0;
    int calls = 2;
    for (int64_t side = 128; calls > 1 && side <= MAX_SIDE; side *= 2) {
        const ArenaMark mark = scratch_mark(device);
        const Tensor x = random_square(device, dtype, side),
                     out = random_square(device, dtype, side);
        const MatmulArgs gemm = {out, x, x, .transpose_b = true};
        const BlendArgs blend = {.out = out, .x = x, .a = 0.5F};
        rate_of(device, use_gemm ? &gemm : NULL, &blend, 0, &calls); // warm-up to load the kernel
        const double rate = rate_of(device, use_gemm ? &gemm : NULL, &blend, min_seconds, &calls);
        // Bandwidth is taken from the largest size, because small matrices fit in the L2 cache.
        best = use_gemm ? fmax(best, rate) : rate;
        device_release(device, mark);
    }
    return best;
}

Roofline cuda_measure(const Backend *backend, Effort effort) {
    const double min_seconds = effort == EFFORT_FULL ? 0.05 : 0.005;
    Device device;
    if (!device_open(&device, *backend, MAX_BYTES, &(Error){0}))
        return (Roofline){0};
    Roofline roofline = {.bf16_flops = best_rate(&device, DTYPE_BF16, true, min_seconds)};
    roofline.f32_flops = best_rate(&device, DTYPE_F32, true, min_seconds);
    roofline.bytes = best_rate(&device, DTYPE_F32, false, min_seconds);
    device_close(&device);
    return roofline;
}
