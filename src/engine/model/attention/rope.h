// RoPE's frequencies and gains, with YaRN applied at every length, as transformers does.
#pragma once

#include "config/model_config.h"
#include "engine/backend/device.h"

typedef struct {
    Tensor frequencies;    // F32 [1, rotary_dim / 2]
    float gain;            // on the rotated columns
    float attention_scale; // on the logits
} Rope;

Rope rope_create(Device *device, const ModelConfig *config);
