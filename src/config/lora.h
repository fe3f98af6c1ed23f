// The settings of LoRA.
#pragma once

#include "config/setting.h"

typedef enum { LORA_ATTENTION, LORA_MLP, LORA_EXPERTS, LORA_TARGETS } LoraTarget;

#define LORA_TARGET_CHOICES "attention|mlp|experts"
#define LORA_TARGETS_HELP \
    "the layers that get adapters; mlp is the dense MLPs and shared experts (default: all)"

typedef struct {
    int64_t rank; // 0 without LoRA
    double alpha;
    IntegerList targets; // each a LoraTarget, in that order
} LoraSettings;
