// Model FLOPs as Megatron-Bridge counts them: forward and backward, with nothing for recomputation
// or the router. Sparse attention counts in the latent space, and dense attention in the heads'.
#pragma once

#include "parallel/chunks.h"

double model_flops_per_token(const Recipe *recipe, Stage stage);
double block_flops_per_token(const Recipe *recipe, Stage stage, int64_t block);

// The mean number of keys that a token has, if it may have at most `limit`.
double mean_keys(const Recipe *recipe, int64_t limit);
