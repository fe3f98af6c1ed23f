// What a checkpoint calls its files.
#pragma once

#define RANK_FILE_PREFIX "rank-"
#define SHARD_FORMAT RANK_FILE_PREFIX "%05d.safetensors"
#define LISTING_FORMAT RANK_FILE_PREFIX "%05d.json"
