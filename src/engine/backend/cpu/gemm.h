// One thread's matrix product: the packing driver that matmul, the experts and attention all use.
#pragma once

#include "engine/backend/cpu/internal.h"

typedef struct {
    GemmTarget target; // = addend + a * b
    PackSource a, b;
    int64_t depth;
} Gemm;

// The largest product that a GemmBuffers must serve.
typedef struct {
    int64_t rows, cols, depth;
    Dtype out;
    bool mxfp8; // either operand may be
} GemmBounds;

typedef struct {
    const GemmKernels *kernels;
    const MxKernels *mx;
    PanelWord *a, *b;
    int64_t b_words;
    float *partial;    // sums between depth blocks, when the output is too narrow to hold them
    uint16_t *rounded; // a few rows of an MXFP8 operand
} GemmBuffers;

const GemmKernels *gemm_kernels(const Backend *backend, Dtype a, Dtype b);

// The most columns whose packed panels stay in the L2 cache.
int64_t gemm_block_cols(const Backend *backend, const GemmKernels *kernels, int64_t depth);

GemmBuffers gemm_take_buffers(const Backend *backend, const GemmKernels *kernels, GemmBounds bounds,
                              Workspace *workspace);

// The rows and columns from (row, col) on, at most `rows` by `cols`.
Gemm gemm_block(const Gemm *gemm, int64_t row, int64_t col, int64_t rows, int64_t cols);

// Each element's sum runs in an order set by the depth alone, however the product was cut up.
// `next` is optional: the product that this thread expects to run next, whose start is prefetched.
void gemm_run(const Gemm *gemm, const Gemm *next, const GemmBuffers *buffers);
