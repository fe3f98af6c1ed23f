// Rotary position embeddings (RoPE), with linear, YaRN or Llama 3 scaling. As in transformers, the
// scaling applies at every sequence length.
#pragma once

#include "config/model_config.h"
#include "engine/backend/device.h"

typedef struct {
    Tensor frequencies;    // F32 [1, rotary_dim / 2]
    float gain;            // YaRN's attention factor, which multiplies the cosines and sines
    float attention_scale; // the softmax scale
} Rope;

Rope rope_create(Device *device, const ModelConfig *config);
// Returns the cosines and sines of the I32 `positions`, in memory that is kept for the backward
// pass (see backend/arena.h).
Tensor rope_table(Device *device, const Rope *rope, Tensor positions);
