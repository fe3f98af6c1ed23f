// The model as a chain of blocks, cut into the chunks that a pipeline deals to its stages in turn.
#pragma once

#include "base/util.h"
#include "config/engine_settings.h"

// Layer i is block 1 + i. The ending is the final norm and the depths of multi-token prediction.
typedef enum { BLOCK_EMBEDDING, BLOCK_LAYER, BLOCK_NORM_AND_MTP, BLOCK_HEAD } BlockKind;

enum { MAX_BLOCKS = MAX_LAYERS + 3, MAX_CHUNKS = 2 * MAX_LAYERS };

static inline int64_t block_count(const ModelConfig *config) {
    return config->num_hidden_layers + 3;
}

static inline BlockKind block_kind(const ModelConfig *config, int64_t block) {
    const int64_t layers = config->num_hidden_layers;
    return block == 0            ? BLOCK_EMBEDDING
           : block <= layers     ? BLOCK_LAYER
           : block == layers + 1 ? BLOCK_NORM_AND_MTP
                                 : BLOCK_HEAD;
}

typedef struct {
    int count;
    int16_t starts[MAX_CHUNKS + 1]; // each one's first block, and then the number of blocks
} Chunks;

// It may have none.
static inline Range chunk_blocks(const Chunks *chunks, int chunk) {
    return (Range){chunks->starts[chunk], chunks->starts[chunk + 1] - chunks->starts[chunk]};
}

// Reads a Megatron layout string, such as Et*4|(t*4|)*14tmL.
bool chunks_parse(Chunks *chunks, const char *text, const EngineSettings *settings, Error *error);

// In that notation. The caller frees it.
char *chunks_describe(const Chunks *chunks, const EngineSettings *settings);

// The most that chunks_balanced() can make.
int64_t chunks_limit(const EngineSettings *settings);

// The cut with the least sum of squared costs. `costs` has one for each block.
Chunks chunks_balanced(const EngineSettings *settings, int count, const double *costs);
