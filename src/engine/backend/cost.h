// Each op's contract on shapes, and the work it does, the same for every back end.
#pragma once

#include "engine/backend/ops.h"

typedef struct {
    double flops;     // two for each multiply-add of a matrix product, unless recomputed or masked
    double bytes;     // of the arguments, each counted once per read and once per write
    bool bf16;        // both factors of its products are
    int64_t shape[4]; // of a matrix product: count, rows, columns, depth
    bool mxfp8;       // the factors of its products count as quantised
    double masked;    // FLOPs beyond `flops`, on pairs of tokens that a selection then drops
    double scores;    // logits that it makes: pairs of tokens, times heads
    double gathered;  // elements of keys that it fetches for one query at a time
    double gating;    // of `bytes`, those of a product's SwiGLU
} OpCost;

// These abort if the shapes do not fit together.
#define X(op, Args) OpCost op##_cost(const Args *args);
FOR_EACH_OP(X)
#undef X
