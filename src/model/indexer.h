// The DSA indexer: a light attention whose scores choose each token's top-k keys. Only the choice
// leaves it, so the language-model loss gives it no gradient.
#pragma once

#include "model/params.h"
#include "model/pass.h"

typedef struct {
    Param *query, *key, *key_gain, *key_bias, *head_weights;
} Indexer;

Indexer indexer_declare(Scope scope, const ModelConfig *config);

// `x` is the layer's normalised input, and `query_latent` MLA's.
void indexer_forward(const Pass *pass, const Indexer *indexer, Tensor selection, Tensor x,
                     Tensor query_latent);
