// A PEFT LoRA adapter beside a model's weights, which is merged into them as they are read.
#pragma once

#include "run/checkpoint/archive.h"

// PEFT's two file names, and the prefix of the tensor names in its weights file.
extern const char PEFT_CONFIG[], PEFT_WEIGHTS[], PEFT_PREFIX[];

// Which of the stored factors' values make up a weight's change, scale * B * A.
typedef struct {
    int64_t rank;
    float scale;
    int64_t a_row, b_row;       // the weight's first rows in each
    int64_t b_column, b_stride; // B's column k is b_column + k * b_stride
    bool is_transposed;         // an embedding's change is the transpose of that product
} LoraLayout;

// All zeros is none.
typedef struct {
    json_t *config;
    Archive tensors;
    json_t *changes; // by the name of the weight, or of the fused experts' parameter
} PeftAdapter;

// What the adapter does to one weight. Each tensor may be NULL.
typedef struct {
    Archived *replacement; // a whole new weight, as modules_to_save gives
    Archived *a, *b;
    LoraLayout layout;
} AdapterChange;

// Opens the model's adapter, if it has one, and refuses any that cannot be merged as transformers
// would apply it. Close it whether or not this succeeds.
bool adapter_open(PeftAdapter *adapter, Archive *model, Error *error);
void adapter_close(PeftAdapter *adapter);

bool adapter_find(PeftAdapter *adapter, const Archived *weight, AdapterChange *change,
                  Error *error);
