// Model FLOPs as Megatron-Bridge counts them for DSA: forward and backward, attention in the latent
// space over the selected keys, and nothing for recomputation or the router.
#pragma once

#include "config/recipe.h"

double model_flops_per_token(const Recipe *recipe);
