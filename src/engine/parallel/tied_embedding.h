// Tied embeddings under pipeline parallelism, where the LM head on the last stage computes with a
// copy of the first stage's embedding. Megatron all-reduces the two gradients over its embedding
// group, and updates both copies. Here the all-reduce is split in two: the copy's gradient is
// reduced to the first stage, which sends the updated weights back. The optimizer state, the
// gradient norm and checkpoints therefore have the table only once.
//
// A rank exchanges only its ZeRO-1 shard. Both functions do nothing outside the embedding group.
#pragma once

#include "engine/model/model.h"

// Adds the copy's gradient to the embedding's. Call it after the data-parallel reduce-scatter.
void tied_embedding_reduce_grad(Model *model);

// Sends the embedding to the copy, if it got a gradient or `always` is true. Call it before the
// data-parallel all-gather.
void tied_embedding_send_weights(Model *model, bool always);
