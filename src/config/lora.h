// The settings of LoRA.
#pragma once

#include "config/setting.h"

// The groups of matrices. The targets that follow them in LORA_TARGET_CHOICES are matrices' names.
typedef enum { LORA_ATTENTION, LORA_MLP, LORA_EXPERTS, LORA_GROUPS } LoraGroup;

#define LORA_TARGET_CHOICES                                                               \
    "attention|mlp|experts|q_proj|q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj|" \
    "gate_proj|up_proj|down_proj"
#define LORA_TARGETS_HELP                                                                    \
    "the matrices that get adapters, by group or by name; mlp is the dense MLPs and shared " \
    "experts, and a name such as up_proj means that matrix in every MLP and expert (default: all)"

typedef struct {
    int64_t rank; // 0 without LoRA
    double alpha;
    IntegerList targets; // places in LORA_TARGET_CHOICES, in that order
} LoraSettings;

// Whether a matrix of that group gets an adapter. `matrix` is its name, such as "o_proj", which may
// go on after a dot. `lora` may be NULL.
bool lora_adapts(const LoraSettings *lora, LoraGroup group, const char *matrix);
