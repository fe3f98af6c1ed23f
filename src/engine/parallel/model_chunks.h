// For pipeline parallelism, the model is a sequence of blocks: the embedding, each layer, the final
// norm with multi-token prediction (MTP), and the LM head. Consecutive blocks form model chunks,
// which are assigned to the pipeline stages round-robin. Several chunks per stage are Megatron's
// virtual pipeline stages.
#pragma once

#include "base/util.h"
#include "config/engine_settings.h"

// Layer i is block 1 + i. One block holds the final norm and all MTP depths.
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
    int16_t starts[MAX_CHUNKS + 1]; // each chunk's first block, then the number of blocks
} Chunks;

// A chunk may be empty.
static inline Range chunk_blocks(const Chunks *chunks, int chunk) {
    return (Range){chunks->starts[chunk], chunks->starts[chunk + 1] - chunks->starts[chunk]};
}

// Reads a Megatron layout string, such as Et*4|(t*4|)*14tmL.
bool chunks_parse(Chunks *chunks, const char *text, const EngineSettings *settings, Error *error);

// Writes the chunks as a layout string. The caller frees the result.
char *chunks_describe(const Chunks *chunks, const EngineSettings *settings);

// The largest `count` that chunks_balanced() accepts.
int64_t chunks_limit(const EngineSettings *settings);

// Returns the split with the smallest sum of squared chunk costs. `costs` has one entry per block.
Chunks chunks_balanced(const EngineSettings *settings, int count, const double *costs);
