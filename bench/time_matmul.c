// Times the CPU back end's matmul alone, on BF16 operands, for bench/libraries.py.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/host.h"
#include "base/text.h"
#include "engine/backend/cpu/cpu.h"
#include "engine/backend/device.h"

enum { COUNT, ROWS, COLS, DEPTH, SIZES };

static const double MIN_SECONDS = 0.5;

static Tensor first_matrix(Device *device, int64_t count, int64_t rows, int64_t cols,
                           bool transposed) {
    const Tensor all = saved_tensor(device, "matrices", DTYPE_BF16,
                                    count * (transposed ? cols : rows), transposed ? rows : cols);
    op_fill_normal(device, &(FillNormalArgs){all, (uint64_t)rows, 0, 1});
    return tensor_rows(all, 0, all.rows / count);
}

static MatmulArgs make_matmul(Device *device, const int64_t *n, const char *layout) {
    MatmulArgs args = {.transpose_a = layout[0] == 'T',
                       .transpose_b = layout[1] == 'T',
                       .batch = n[COUNT],
                       .out_step = n[ROWS] * n[COLS],
                       .a_step = n[ROWS] * n[DEPTH],
                       .b_step = n[DEPTH] * n[COLS]};
    args.out = first_matrix(device, n[COUNT], n[ROWS], n[COLS], false);
    args.a = first_matrix(device, n[COUNT], n[ROWS], n[DEPTH], args.transpose_a);
    args.b = first_matrix(device, n[COUNT], n[DEPTH], n[COLS], args.transpose_b);
    op_matmul(device, &args);
    return args;
}

int main(int count, char **arguments) {
    int64_t n[SIZES];
    bool ok = count == 2 + SIZES && strlen(arguments[1]) == 2 && strspn(arguments[1], "NT") == 2;
    for (int i = 0; ok && i < SIZES; i++)
        ok = text_to_integer(arguments[2 + i], &n[i]) && n[i] > 0 && n[i] < 1 << 20;
    if (!ok) {
        fputs("usage: time_matmul NN|NT|TN|TT COUNT ROWS COLS DEPTH\n", stderr);
        return 2;
    }
    const Backend backend = cpu_backend(cpu_kernels_supported(0), host_cores());
    Device device = device_dry(backend);
    make_matmul(&device, n, arguments[1]);
    Error error;
    if (!device_open(&device, backend, device.arena.peak.bytes, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 2;
    }
    const MatmulArgs args = make_matmul(&device, n, arguments[1]);
    double best = INFINITY;
    const double begun = monotonic_seconds();
    for (int tries = 0; tries < 3 || monotonic_seconds() - begun < MIN_SECONDS; tries++) {
        const double start = monotonic_seconds();
        op_matmul(&device, &args);
        best = fmin(best, monotonic_seconds() - start);
    }
    printf("%.1f\n", matmul_cost(&args).flops / best / 1e9);
    device_close(&device);
    return 0;
}
