// Writes a source's weights to a safetensors file, in any type, a few rows at a time.
#pragma once

#include "run/hf/weight.h"

// RoPE pairs either adjacent columns (interleaved) or the two halves of a head's rotary columns.
// Permuting the rows of the weights that produce those columns converts between the two layouts,
// and changes no dot product. All zeros is the identity permutation.
typedef struct {
    int64_t head;     // rows per head; for a vector, elements per head
    Range rotary;     // the rotary rows within a head
    bool interleaves; // whether the result is the interleaved layout
} RopeOrder;

// The permutation that gives one of the model's tensors the RoPE layout that transformers expects.
RopeOrder rope_order_of(const ModelConfig *model, const char *name);

typedef struct {
    char *name;
    Weight weight;
    Shape shape; // the weight's, or its first rows
    Dtype dtype; // FP8 adds a tensor of scales
    RopeOrder order;
} Packed;

// All zeros is an empty one.
typedef struct {
    Packed *items;
    size_t count;
} Pack;

// Takes over `name`.
void pack_add(Pack *pack, char *name, const Weight *weight, Shape shape, Dtype dtype);
void pack_free(Pack *pack);

int64_t packed_bytes(const Packed *item);

// Gives `weight_map` the file of each of their tensors.
void pack_list(const Packed *items, size_t count, const char *file, json_t *weight_map);

// Refuses values that are not finite in their new type.
// On a bucket it is written in order, and in place, so `path` must be in a draft.
bool pack_write(const Packed *items, size_t count, const char *path, bool on_bucket, Error *error);
