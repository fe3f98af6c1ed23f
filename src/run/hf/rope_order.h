// RoPE pairs either neighbours or the two halves of a head's rotary columns. Permuting the weights
// that make those columns turns one layout into the other, and changes no dot product.
#pragma once

#include "config/model_config.h"

// Of a matrix's rows, or a vector's elements. All zeros leaves them as they are.
typedef struct {
    int64_t head; // how many each head has
    Range rotary; // within a head
    bool interleaves;
} RopeOrder;

// How one of `model`'s tensors must be permuted for the layouts that transformers gives its type.
RopeOrder rope_order_of(const ModelConfig *model, const char *name);

// The row or element of the unpermuted tensor that goes to `place`.
int64_t rope_order_source(RopeOrder order, int64_t place);
