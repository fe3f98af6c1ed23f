// What a checkpoint calls its files, and the optimizer's state beside a weight.
#pragma once

#define RANK_FILE_PREFIX "rank-"
#define SHARD_FORMAT RANK_FILE_PREFIX "%05d.safetensors"
#define LISTING_FORMAT RANK_FILE_PREFIX "%05d.json"

#define REMAINDER_PREFIX "remainder."
#define ADAM_M_PREFIX "adam_m."
#define ADAM_V_PREFIX "adam_v."
#define MOMENTUM_PREFIX "momentum."
