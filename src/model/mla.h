// Multi-head latent attention, sparse or dense, in the absorbed form: each head's key
// projection moves onto its query, and its value projection after the attention. All heads then
// share one key per token, [latent ; rotary], and expanded keys and values never exist.
#pragma once

#include "model/indexer.h"
#include "model/linear.h"
#include "model/norm.h"

typedef struct {
    Param *down; // to [query latent ; key-value latent ; rotary key]
    Norm query_norm, latent_norm;
    Param *query_up;  // from the query latent, or from the input if there is none
    Param *latent_up; // for each head, the rows that make its keys and then its values
    Param *output;
    Indexer indexer;
    bool has_indexer;
    Tensor largest_logits; // F32 [1, H] over this step; present only for QK-clip
} Mla;

typedef struct {
    Tensor down;              // [T, r_q + r + d_rope]
    LinearInput query_latent; // [T, r_q], normalised
    Tensor queries;           // [T, H * (d_nope + d_rope)]
    AttentionArgs attention;
    LinearInput values; // [T, H * d_v]
} MlaSaved;

typedef struct {
    Tensor keys; // I32 [T, top-k]; absent for dense attention
    bool known;  // else this layer's indexer is to fill it in
} Selection;

Mla mla_declare(Scope scope, const Recipe *recipe, bool has_indexer);

// out = residual + attention(x)
MlaSaved mla_forward(const Pass *pass, const Mla *mla, Tensor out, Tensor x, Tensor residual,
                     Selection selection);
void mla_backward(const Pass *pass, const Mla *mla, const MlaSaved *saved, Tensor dx, Tensor dy,
                  LinearInput x);
