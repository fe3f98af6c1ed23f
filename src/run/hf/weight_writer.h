// Writes the weights of a model or a run to a safetensors file a few rows at a time, converting
// their dtype. FP8 is quantized blockwise, as in DeepSeek-V3.
#pragma once

#include "run/hf/weight.h"

// RoPE pairs either adjacent columns (interleaved) or the two halves of a head's rotary columns.
// Permuting the rows of the weights that produce those columns converts between the two layouts,
// and changes no dot product. A zeroed struct is the identity permutation.
typedef struct {
    int64_t head;     // rows per head; for a vector, elements per head
    Range rotary;     // the rotary rows within a head
    bool interleaves; // whether the result is the interleaved layout
} RopePermutation;

// The permutation that gives one of the model's tensors the RoPE layout that transformers expects.
RopePermutation rope_permutation_of(const ModelConfig *model, const char *name);

typedef struct {
    char *name;
    SourceWeight weight;
    Shape shape; // may have fewer rows than the weight, to write only its first rows
    Dtype dtype; // FP8 adds a tensor of scales
    RopePermutation order;
} WriteItem;

// A zeroed struct is an empty list.
typedef struct {
    WriteItem *items;
    size_t count;
} WriteList;

// Takes ownership of `name`.
void write_list_add(WriteList *outputs, char *name, const SourceWeight *weight, Shape shape,
                    Dtype dtype);
void write_list_free(WriteList *outputs);

int64_t write_item_bytes(const WriteItem *item);

// Maps each item's tensors to `file` in the weight_map of a safetensors index.
void write_list_index(const WriteItem *items, size_t count, const char *file, json_t *weight_map);

// Fails if a value is not finite in its new dtype. On a bucket the file is written sequentially and
// with no temporary name, so `path` must be in a staging folder.
bool write_list_save(const WriteItem *items, size_t count, const char *path, bool on_bucket,
                     Error *error);
