// The single-threaded GEMM driver, which packs operands and calls the micro-kernels. The matmul,
// expert and attention ops all use it. panels.h defines the terms depth, lane, word and panel.
#pragma once

#include "engine/backend/cpu/internal.h"

typedef struct {
    GemmTarget target; // target.out = target.addend + a * b
    PackSource a, b;
    int64_t depth;
} Gemm;

// The largest GEMM that a set of GemmBuffers must serve.
typedef struct {
    int64_t rows, cols, depth;
    Dtype out;
    bool mxfp8; // either operand may be quantized
} GemmBounds;

typedef struct {
    const GemmKernels *kernels;
    const MxKernels *mx;
    PanelWord *a, *b;
    int64_t b_words, b_panels; // `b` has room for this many words, in at most this many panels
    float *partial;            // FP32 partial sums between depth blocks, if the output is BF16
    uint16_t *rounded;         // a few rows of an operand, rounded to MXFP8 values before packing
} GemmBuffers;

const GemmKernels *gemm_kernels(const Backend *backend, Dtype a, Dtype b);

// Returns the most columns of B whose packed panels fit in the L2 cache.
int64_t gemm_block_cols(const Backend *backend, const GemmKernels *kernels, int64_t depth);

GemmBuffers gemm_take_buffers(const Backend *backend, const GemmKernels *kernels, GemmBounds bounds,
                              Workspace *workspace);

// The block of the GEMM's output that starts at (row, col), and is at most `rows` by `cols`.
Gemm gemm_block(const Gemm *gemm, int64_t row, int64_t col, int64_t rows, int64_t cols);

// The order of each element's sum depends only on the depth, not on how the output was split.
// `next` is optional: it is the GEMM that this thread expects to run next, and is prefetched.
void gemm_run(const Gemm *gemm, const Gemm *next, const GemmBuffers *buffers);
