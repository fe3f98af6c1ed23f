// The head and its cross-entropy, forward and backward together, a chunk of tokens at a time: only
// one chunk's logits ever exist.
#pragma once

#include "model/params.h"
#include "model/pass.h"

// Is shown each chunk's F32 logits. `first_token` counts within the global batch.
typedef struct {
    void (*receive)(void *context, Tensor logits, int64_t first_token);
    void *context;
} LogitSink;

typedef struct {
    Tensor total;   // F64 [1, 1]: gains the sum of the tokens' losses
    Tensor dx;      // optional: the gradient of scale * that sum
    Tensor x;       // [T, d], normalised
    Tensor targets; // I32 [T, 1]
    float scale;
    int64_t chunk;
    LogitSink sink; // optional
} HeadLoss;

void head_loss(const Pass *pass, Param *head, const HeadLoss *loss);
