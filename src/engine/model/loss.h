// The head and its cross-entropy, forward and backward together, a chunk of tokens at a time: only
// one chunk's logits ever exist.
#pragma once

#include "engine/model/params.h"
#include "engine/model/pass.h"

// Is shown the F32 logits, for some consecutive tokens of the global batch and some consecutive ids
// at a time.
typedef struct {
    void (*receive)(void *context, Tensor logits, int64_t first_token, int64_t first_id);
    void *context;
} LogitSink;

typedef struct {
    Tensor total;   // F64 [1, 1]: gains the sum of the tokens' losses
    Tensor dx;      // optional: the gradient of scale * that sum
    Tensor x;       // [T, d], normalised
    Tensor targets; // I32, of the wide tokens
    float scale;
    int64_t chunk;
    LogitSink sink; // optional
} HeadLoss;

void head_loss(const Pass *pass, Param *head, const HeadLoss *loss);
