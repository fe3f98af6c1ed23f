// Model FLOPs as Megatron-Bridge counts them: forward and backward, with nothing for recomputation
// or the router. Sparse attention counts in the latent space, and dense attention in the heads'.
#pragma once

#include "engine/parallel/model_chunks.h"

double model_flops_per_token(const EngineSettings *settings, DsaPhase phase);
double block_flops_per_token(const EngineSettings *settings, DsaPhase phase, int64_t block);

// In the sparse stage, if the model has one.
double final_flops_per_token(const EngineSettings *settings);

// The most even cut by those.
Chunks chunks_by_flops(const EngineSettings *settings, int count);
