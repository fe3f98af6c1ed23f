// How the ops that sum over rows or elements divide their work. Shapes alone decide, so the order
// of each sum is the same on every GPU.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/cuda/cuda.h"

typedef struct {
    int64_t blocks;
    double *sums; // one for each block
} ReduceWorkspace;

ReduceWorkspace reduce_workspace(const ReduceArgs *a, Workspace *workspace);

// A team is the threads that share a row: a power of two, within one block. Up to MAX_CACHED_COLS,
// each thread has at most MAX_CACHED_VEC8S runs of 8 columns.
enum { ROW_BLOCK = 256, MAX_CACHED_VEC8S = 4, MAX_CACHED_COLS = ROW_BLOCK * MAX_CACHED_VEC8S * 8 };

int row_threads(int64_t cols);

// Each block sums the gradients of the gain and the bias over its own rows.
typedef struct {
    int64_t blocks;
    int gradients;          // how many of those two are summed; the gain's is first
    int64_t running_floats; // of a block's running sums of one gradient
    float *running;         // [blocks, gradients, running_floats]; NULL if in shared memory
    float *sums;            // [blocks, gradients, cols]
} NormWorkspace;

NormWorkspace norm_backward_workspace(const NormBackwardArgs *a, Workspace *workspace);

// Tokens are sorted by id. Where one id fills a whole bundle of places, that is summed ahead.
enum { TOKEN_BLOCK = 64 };

typedef struct {
    uint64_t *keys[2]; // [T] each, for sorting to and fro
    int32_t *run_ends; // [T]
    Tensor block_sums; // F32 [T / TOKEN_BLOCK, d]
} EmbedWorkspace;

EmbedWorkspace embed_backward_workspace(const EmbedBackwardArgs *a, Workspace *workspace);

// A warp sums up each segment of a row of logits, as if it were a part of the vocabulary.
enum { LOGIT_SEGMENT = 1024 };

float *segment_totals_workspace(Tensor logits, Workspace *workspace); // [T, segments, PART_TOTALS]
float *row_totals_workspace(Tensor logits, Workspace *workspace);     // [T, PART_TOTALS]

#ifdef __cplusplus
}
#endif
