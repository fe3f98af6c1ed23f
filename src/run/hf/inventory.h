// Lists the stored names and shapes of a model's tensors, using only the model's config.
#pragma once

#include "config/recipe.h"
#include "run/hf/tensor_names.h"

typedef enum {
    ROLE_PROJECTION,  // a matrix that released FP8 models quantize
    ROLE_UNQUANTIZED, // a matrix that FP8 models leave unquantized, such as the embedding
    ROLE_SMALL,       // a small parameter, which a run keeps in FP32
    ROLE_ROUTER_BIAS,
    ROLE_ADAPTER,
} TensorRole;

typedef struct {
    char name[NAME_SIZE];
    Shape shape;
    TensorRole role;
} TensorSpec;

typedef struct {
    TensorSpec *items;
    size_t count;
} Inventory;

// Includes the recipe's LoRA adapters, and all MTP layers if `with_mtp` is true. The caller frees
// `items`.
Inventory inventory_of(const Recipe *recipe, bool with_mtp);
