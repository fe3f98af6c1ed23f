// Reads a PEFT LoRA adapter, either to merge it into its base model's weights or to continue
// training it.
#pragma once

#include "io/hub/peft_folder.h"
#include "run/hf/adapter_config.h"
#include "run/hf/encoded_tensor.h"

// One weight's update is scale * B * A. A zeroed struct is no update.
typedef struct {
    EncodedTensor a, b;
    float scale;
    bool is_transposed; // an embedding's update is the transpose of B * A
} LoraUpdate;

// The rows that trainable_token_indices replaces in an embedding or output head, if there are any.
typedef struct {
    EncodedTensor rows;
    const json_t *ids; // a valid token id for each row
} TokenRows;

// A zeroed struct means that there is no adapter.
typedef struct {
    json_t *config;
    bool has_own_folder;  // its base model is in another folder
    bool ties_embeddings; // its base model ties the embedding and the output head
    Archive tensors;
    // Maps the name of a weight, or of fused experts, to an object with its "rank", its "alpha",
    // and the tensor names "a" and "b".
    json_t *updates;
    json_t *replacements; // maps a weight to the adapter's tensor that replaces it whole
    json_t *token_rows;   // maps a weight to the "tensor" and "ids" of its trainable tokens
    int64_t vocab_size;   // the rows of its saved embeddings, or 0
} PeftAdapter;

// Matches the adapter's tensors with the model's `weights` (see names_find()). The caller has set
// `config` and the two flags, and has opened the folder of `tensors`. Refuses an adapter that Moxie
// cannot apply as transformers would.
bool adapter_read(PeftAdapter *adapter, const json_t *weights, Error *error);
void adapter_close(PeftAdapter *adapter);

// The rank and alpha of the adapter's update to a weight. The rank is 0 if there is no update.
LoraSize adapter_update_size(const PeftAdapter *adapter, const char *weight);

// Finds the update to a weight of that shape, if there is one.
bool adapter_find_update(PeftAdapter *adapter, const char *weight, Shape shape, LoraUpdate *update,
                         Error *error);

// Finds the trainable tokens' rows of a weight of that shape, if there are any.
bool adapter_find_tokens(PeftAdapter *adapter, const char *weight, Shape shape, TokenRows *tokens,
                         Error *error);

// Whether modules_to_save or trainable_token_indices has the embedding or the output head.
bool adapter_trains_embeddings(const PeftAdapter *adapter);
