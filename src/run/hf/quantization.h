// Identifies a checkpoint's quantization from its quantization_config and its tensors' names, and
// refuses one that Moxie cannot decode.
#pragma once

#include "run/hf/tensor_names.h"

typedef struct {
    json_t *config;   // the quantization_config, or NULL
    int64_t block[2]; // the rows and columns that share a scale in DeepSeek's FP8 format
    bool is_decoded;  // some tensors have a format that Moxie reads but does not write
} Quantization;

// The values for a model that has no quantization_config.
Quantization quantization_default(void);

// Reads the quantization_config in a model's config, which may be NULL. Free the quantization
// whether or not this succeeds.
bool quantization_read(Quantization *quantization, const json_t *model_config, Archive *files,
                       Error *error);
void quantization_free(Quantization *quantization);

// The method and its format, such as "modelopt, NVFP4". The caller frees the text.
char *quantization_describe(const Quantization *quantization);

// Returns a new array of the "weights" objects in compressed-tensors' config_groups.
json_t *quantization_schemes(const Quantization *quantization);

// Whether the tensor is a scale or offset for quantizing activations or the KV cache.
bool name_quantizes_activations(const char *name);
