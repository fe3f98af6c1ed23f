// What lies between MLA's queries and latents and its values.
//
// Absorbed, each head's key projection moves onto its query, and its value projection after the
// attention. All heads then share one key per token, so a selection of keys is cheap to gather, but
// each pair of tokens costs 2 r + d_rope multiply-adds a head. Expanded, each head has keys and
// values of its own, and a pair costs d_nope + d_rope + d_v, but every visible pair is multiplied.
#pragma once

#include "engine/model/attention/mla.h"

// The pass that these get is the widened one.
struct MlaForm {
    // Makes the attention's inputs. With selective recomputation they are scratch memory.
    void (*prepare)(const Pass *pass, const Mla *mla, MlaSaved *s);
    // `largest` is optional: F32 [T, H].
    void (*attend)(const Pass *pass, MlaSaved *s, Tensor largest);
    // Returns the values, perhaps in scratch memory, and keeps them. It too may be done again.
    Tensor (*find_values)(const Pass *pass, const Mla *mla, MlaSaved *s);
    // Returns the queries' gradient, perhaps in scratch memory. `dkeys` is F32.
    Tensor (*backward)(const Pass *pass, const Mla *mla, const MlaSaved *s, Tensor dkeys,
                       Tensor dvalues);
};

extern const MlaForm MLA_ABSORBED, MLA_EXPANDED;

typedef struct {
    int64_t heads, query_rank, rank, nope, rope, value;
} MlaSizes;

static inline MlaSizes mla_whole_sizes(const ModelConfig *c) {
    return (MlaSizes){c->num_attention_heads, c->q_lora_rank,      c->kv_lora_rank,
                      c->qk_nope_head_dim,    c->qk_rope_head_dim, c->v_head_dim};
}

// With this rank's heads.
static inline MlaSizes mla_sizes(const Pass *pass) {
    MlaSizes sizes = mla_whole_sizes(pass->config);
    sizes.heads /= pass->tensor.group.size;
    return sizes;
}

// Turns the last d_rope columns of each of `heads` heads.
static inline void mla_rotate(const Pass *pass, Tensor out, Tensor x, int64_t heads, bool inverse) {
    const int64_t rope = pass->config->qk_rope_head_dim;
    op_rope(pass->device,
            &(RopeArgs){.out = head_cols(out, out.cols / heads, out.cols / heads - rope, rope),
                        .x = head_cols(x, x.cols / heads, x.cols / heads - rope, rope),
                        .table = pass->own.rope_table,
                        .interleaved = pass->config->rope_interleave,
                        .inverse = inverse});
}
