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
    SourceWeight weight;
    Shape shape; // the weight's, or its first rows
    Dtype dtype; // FP8 adds a tensor of scales
    RopeOrder order;
} WriteItem;

// All zeros is an empty one.
typedef struct {
    WriteItem *items;
    size_t count;
} WriteList;

// Takes over `name`.
void write_list_add(WriteList *outputs, char *name, const SourceWeight *weight, Shape shape,
                    Dtype dtype);
void write_list_free(WriteList *outputs);

int64_t write_item_bytes(const WriteItem *item);

// Gives `weight_map` the file of each of their tensors.
void write_list_index(const WriteItem *items, size_t count, const char *file, json_t *weight_map);

// Refuses values that are not finite in their new type.
// On a bucket it is written in order, and in place, so `path` must be in a draft.
bool write_list_save(const WriteItem *items, size_t count, const char *path, bool on_bucket,
                     Error *error);
