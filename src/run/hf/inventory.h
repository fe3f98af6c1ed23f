// Lists the stored names and shapes of a model's tensors, using only the model's config.
#pragma once

#include "config/recipe.h"
#include "engine/model/params.h"
#include "io/storage/safetensors.h"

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

// The name of a tensor or a module. A name that is too long is truncated, and then matches nothing.
typedef struct {
    char text[2 * NAME_SIZE];
} TensorName;

TensorName tensor_name(const char *format, ...) PRINTF_LIKE(1);

// Returns N for model.layers.N.*, or else -1. `rest`, unless NULL, gets the text after the number.
int64_t name_layer(const char *name, const char **rest);

// Returns N for *.mlp.experts.N.*, or else -1.
int64_t name_expert(const char *name);
