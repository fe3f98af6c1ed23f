// One thread's matrix product: the packing driver that matmul, the experts and attention all use.
#pragma once

#include "backend/cpu/kernels.h"

// One factor of a product. A lane is a row of the left factor or a column of the right one.
typedef struct {
    Rows rows;
    bool lanes_are_rows; // else the stored rows run along the summed axis
} Operand;

typedef struct {
    GemmTarget target; // = addend + a * b
    Operand a, b;
    int64_t depth;
} Gemm;

// The largest product that a GemmSpace must serve.
typedef struct {
    int64_t rows, cols, depth;
    Dtype out;
} GemmBounds;

typedef struct {
    const GemmKernels *kernels;
    Word *a, *b;
    float *partial; // sums between depth blocks, when the output is too narrow to hold them
} GemmSpace;

const GemmKernels *gemm_kernels(const Backend *backend, Dtype a, Dtype b);

// The most columns whose packed panels stay in the L2 cache.
int64_t gemm_block_cols(const GemmKernels *kernels, int64_t depth);

GemmSpace gemm_take_space(const GemmKernels *kernels, GemmBounds bounds, Workspace *workspace);

// The rows and columns from (row, col) on, at most `rows` by `cols`.
Gemm gemm_block(const Gemm *gemm, int64_t row, int64_t col, int64_t rows, int64_t cols);

// Each element's sum runs in an order set by the depth alone, however the product was cut up.
void gemm_run(const Gemm *gemm, const GemmSpace *space);
