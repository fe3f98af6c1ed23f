// The DSA indexer: a light attention whose scores choose each token's top-k keys. Only the choice
// leaves it, so it learns from a loss of its own, which reaches nothing else. That loss needs no
// gradient from above, so it is taken in the forward pass and nothing is saved.
//
// Each rank has the whole indexer, and runs it for its own tokens against all their sequences'
// keys.
#pragma once

#include "engine/model/params.h"
#include "engine/model/pass.h"

typedef struct {
    Param *query, *key, *key_gain, *key_bias, *head_weights;
} Indexer;

Indexer indexer_declare(Scope scope, const ModelConfig *config, int64_t query_dim, bool frozen);

typedef struct {
    Tensor x, query_latent; // the layer's normalised input, and MLA's latent
    Tensor raw_keys;
    IndexerTopkArgs index; // with a selection once it has chosen
} IndexerInputs;

// The result is scratch memory, which the caller releases.
IndexerInputs indexer_project(const Pass *pass, const Indexer *indexer, Tensor x,
                              Tensor query_latent);

// `selection` is of the wide tokens. It may take more scratch memory.
void indexer_select(const Pass *pass, IndexerInputs *projected, Tensor selection);

// Adds the loss against `attention`, which has run on the wide tokens, and its gradients.
void indexer_learn(const Pass *pass, const Indexer *indexer, const IndexerInputs *projected,
                   const AttentionArgs *attention);
