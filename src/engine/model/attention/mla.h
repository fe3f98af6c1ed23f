// Multi-head latent attention, sparse or dense. Between its projections it takes one of two forms,
// which are the same function: see mla_forms.h.
//
// Ranks share only latents: the keys of whole sequences, and within a tensor group, whose ranks
// each have some of the heads, the query latents. Below, H is this rank's heads, W counts the wide
// tokens, and S all the micro-batch's.
#pragma once

#include "engine/model/attention/indexer.h"
#include "engine/model/linear.h"
#include "engine/model/norm.h"

typedef struct MlaForm MlaForm;

typedef struct {
    Param *down; // to [query latent ; key-value latent ; rotary key]
    Norm query_norm, latent_norm;
    Param *query_up;  // from the query latent, or from the input if there is none
    Param *latent_up; // for each head, the rows that make its keys and then its values
    Param *output;
    Indexer indexer;
    bool has_indexer;
    const MlaForm *forms[PHASE_COUNT];
    Tensor largest_logits; // F32 [1, H] over this step; present only for QK-clip
} Mla;

typedef struct {
    Tensor down;              // [T, r_q + r + d_rope]
    LinearInput query_latent; // [T, r_q], normalised
    Tensor queries;           // [W, H * (d_nope + d_rope)]
    Tensor keys;              // [S, r + d_rope]: the normalised latent, and the turned rotary key
    Tensor selection;
    union {
        AttentionArgs absorbed;
        ExpandedAttentionArgs expanded;
    };
    LinearInput values; // [W, H * d_v]
} MlaSaved;

typedef struct {
    Tensor keys; // I32 [W, top-k]; absent for dense attention
    bool known;  // else this layer's indexer is to fill it in
} Selection;

Mla mla_declare(Scope scope, const EngineSettings *settings, bool has_indexer);

// out = residual + attention(x)
MlaSaved mla_forward(const Pass *pass, const Mla *mla, Tensor out, Tensor x, Tensor residual,
                     Selection selection);
void mla_backward(const Pass *pass, const Mla *mla, const MlaSaved *saved, Tensor dx, Tensor dy,
                  LinearInput x);
