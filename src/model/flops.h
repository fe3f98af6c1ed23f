// Model FLOPs as Megatron-Bridge counts them: forward and backward, with nothing for recomputation
// or the router. Sparse attention counts in the latent space, and dense attention in the heads'.
#pragma once

#include "config/recipe.h"

double model_flops_per_token(const Recipe *recipe, Stage stage);

// The mean number of keys that a token has, if it may have at most `limit`.
double mean_keys(const Recipe *recipe, int64_t limit);
