// A model's tensors as they are on disk, from its config alone.
#pragma once

#include "config/recipe.h"
#include "engine/model/params.h"
#include "io/storage/safetensors.h"

typedef enum {
    ROLE_PROJECTION, // a matrix that released FP8 models quantise
    ROLE_PLAIN,
    ROLE_SMALL, // which a run keeps in F32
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

// With the recipe's adapters, and if `with_mtp` all of its config's MTP layers.
Inventory inventory_of(const Recipe *recipe, bool with_mtp);

// The name of a tensor or a module. A name too long for it is truncated, and then matches nothing.
typedef struct {
    char text[2 * NAME_SIZE];
} TensorName;

TensorName tensor_name(const char *format, ...) PRINTF_LIKE(1);

// N of model.layers.N.*, or -1. `rest`, which may be NULL, gets what follows the number.
int64_t name_layer(const char *name, const char **rest);

// N of *.mlp.experts.N.*, or -1.
int64_t name_expert(const char *name);
