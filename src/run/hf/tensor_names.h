// How Hugging Face checkpoints name their tensors, and how those names map to the model's own.
#pragma once

#include "engine/model/params.h"
#include "run/checkpoint/archive.h"

extern const char EMBEDDING_NAME[], HEAD_NAME[];

// The name of a tensor or a module. A name that is too long is truncated, and then matches nothing.
typedef struct {
    char text[2 * NAME_SIZE];
} TensorName;

TensorName tensor_name(const char *format, ...) PRINTF_LIKE(1);

// Removes `end` from the name, and returns whether it was there.
bool name_strip(TensorName *name, const char *end);

// Returns N for model.layers.N.*, or else -1. `rest`, unless NULL, gets the text after the number.
int64_t name_layer(const char *name, const char **rest);

// Returns N for *.mlp.experts.N.*, or else -1.
int64_t name_expert(const char *name);

// For an MTP layer's copy of the embedding or output head, the original's name. Otherwise NULL.
const char *tied_tensor_name(const char *name);

// Whether the name is that of a LoRA A or B matrix. If so, sets `*weight` to the adapted weight's.
bool name_is_lora_matrix(const char *name, TensorName *weight);

// Whether the tensor has one row for each token of the vocabulary.
bool name_spans_vocabulary(const char *name);

// A multimodal model such as Kimi-K2.5 wraps a text model and a vision tower, and puts the text
// model's tensors under `language_model.`. name_unwrapped() removes that part of a name.
bool name_is_vision_tensor(const char *stored);
TensorName name_unwrapped(const char *stored);

// The model's name for a stored tensor. It is unwrapped, and weight_packed becomes weight.
TensorName name_in_model(const char *stored);

// transformers 5 fuses all of a layer's experts into two parameters, gate_up_proj and down_proj.
// Each is a stack with one matrix per expert, and gate_proj's rows come before up_proj's.
typedef struct {
    int64_t expert;       // -1 if the weight is not a routed expert's
    int64_t part, parts;  // gate_proj is part 0 of 2, up_proj 1 of 2, and down_proj 0 of 1
    TensorName parameter; // the name of the fused parameter
    TensorName module;    // the name in PEFT's target_modules, without the expert's number
} FusedExpert;

FusedExpert fused_expert_of(const char *weight);

// `names` maps the model's names to those of stored tensors. Returns the name of the tensor that
// holds the weight, which may be a stack of fused experts, or NULL.
const char *names_find(const json_t *names, const char *weight);
