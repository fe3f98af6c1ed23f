// The gradient of keys that many tokens attend to. To need neither atomics nor a copy for each
// thread, a chunk of blocks goes through two phases. First threads take blocks, and `prepare` fills
// in each one's factors and weights. Then threads take parts of dkeys, each small enough to stay in
// the L2 cache, and add weights^T * factors to them, block by block in order.
#pragma once

#include "engine/backend/cpu/key_blocks.h"

typedef struct {
    KeyBlocks blocks;
    void (*prepare)(const void *context, const KeyBlock *block, Tensor inputs, Tensor weights,
                    Workspace *scratch);
    const void *context;
    Tensor dkeys; // F32; overwritten
    Dtype dtype;  // of the factors and weights
    int64_t rows_per_token;
    Workspace prepare_size; // as measured
} KeyGradients;

void key_gradients_size(const KeyGradients *gradients, Workspace *workspace);
void key_gradients_run(const KeyGradients *gradients, Workspace *workspace);
