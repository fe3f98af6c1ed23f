// Reads a PEFT LoRA adapter that is in a model's folder, so that it can be merged into the weights.
#pragma once

#include "run/checkpoint/archive.h"

// PEFT's two file names, and the prefix of the tensor names in its weights file.
extern const char PEFT_CONFIG[], PEFT_WEIGHTS[], PEFT_PREFIX[];

// Which parts of the stored A and B matrices form one weight's update, scale * B * A.
typedef struct {
    int64_t rank;
    float scale;
    int64_t a_row, b_row;       // the first rows of A and B that belong to the weight
    int64_t b_column, b_stride; // column k of B is stored column b_column + k * b_stride
    bool is_transposed;         // an embedding's update is the transpose of B * A
} LoraLayout;

// A zeroed struct means that there is no adapter.
typedef struct {
    json_t *config;
    Archive tensors;
    json_t *changes; // maps a weight or fused expert parameter to its "a", "b" and "replacement"
} PeftAdapter;

// What the adapter does to one weight. Each tensor may be NULL.
typedef struct {
    ArchiveTensor *replacement; // a whole new weight, as modules_to_save gives
    ArchiveTensor *a, *b;
    LoraLayout layout;
} AdapterChange;

// Opens the model's adapter, if it has one. Refuses an adapter that Moxie cannot apply as
// transformers would. Close the adapter whether or not this succeeds.
bool adapter_open(PeftAdapter *adapter, Archive *model, Error *error);
void adapter_close(PeftAdapter *adapter);

bool adapter_find(PeftAdapter *adapter, const ArchiveTensor *weight, AdapterChange *change,
                  Error *error);
