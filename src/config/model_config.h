// A model's shape. Fields have the names of their config.json keys.
#pragma once

#include "config/setting.h"

typedef enum {
    GLM_MOE_DSA,
    DEEPSEEK_V32,
    DEEPSEEK_V3,
    KIMI_K2,
    GLM4_MOE_LITE,
    DEEPSEEK_V2
} ModelType;
typedef enum { ROPE_DEFAULT, ROPE_YARN } RopeType;
typedef enum { SCORING_SIGMOID, SCORING_SOFTMAX } Scoring;
typedef enum { TOPK_NOAUX_TC, TOPK_GREEDY, TOPK_GROUP_LIMITED_GREEDY } TopkMethod;
typedef enum { INDEXER_FULL, INDEXER_SHARED } IndexerType;
typedef enum { MLP_DENSE, MLP_SPARSE } MlpType;

// A negative value means that the key is absent.
typedef struct {
    double factor, beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor;
    int64_t original_max_position_embeddings;
} Yarn;

typedef struct {
    ModelType model_type;
    int64_t vocab_size, hidden_size, num_hidden_layers, intermediate_size;
    int64_t first_k_dense_replace;
    IntegerList mlp_layer_types; // an MlpType for each layer
    double rms_norm_eps, latent_norm_eps, initializer_range;

    int64_t num_attention_heads, kv_lora_rank;
    int64_t q_lora_rank; // 0 if queries are not compressed
    int64_t qk_nope_head_dim, qk_rope_head_dim, v_head_dim;
    int64_t num_key_value_heads, qk_head_dim; // only checked for consistency
    double rope_theta;
    RopeType rope_type;
    Yarn yarn;
    bool rope_interleave;
    int64_t max_position_embeddings;

    int64_t index_n_heads, index_head_dim, index_topk;
    bool indexer_rope_interleave;
    IntegerList indexer_types; // an IndexerType for each layer
    char *index_topk_pattern;
    int64_t index_topk_freq, index_skip_topk_offset;

    int64_t n_routed_experts, num_experts_per_tok, n_shared_experts, moe_intermediate_size;
    int64_t n_group, topk_group;
    bool norm_topk_prob;
    double routed_scaling_factor, aux_loss_alpha;
    Scoring scoring_func;
    TopkMethod topk_method;

    int64_t num_nextn_predict_layers;
    int64_t pad_token_id, bos_token_id; // -1 for none
    IntegerList eos_token_id;
} ModelConfig;

// transformers gives MLA's two latent norms this epsilon, whatever the config says.
#define TRANSFORMERS_LATENT_EPS 1e-6

static inline bool model_has_indexer(const ModelConfig *model) {
    return model->model_type == GLM_MOE_DSA || model->model_type == DEEPSEEK_V32;
}

static inline bool layer_has_indexer(const ModelConfig *model, int64_t layer) {
    return model_has_indexer(model) && model->indexer_types.items[layer] == INDEXER_FULL;
}

// Returns the config as transformers interprets it: for most model types, transformers hard-codes
// the RoPE layouts and the router's scoring and top-k method. The result shares `model`'s lists.
ModelConfig model_as_transformers_reads(const ModelConfig *model);

// Fills in the per-layer lists and the values that follow from others, and checks that the shapes
// fit together. Each problem is added to `problems`; see problems_add().
void model_config_derive(ModelConfig *model, const Entries *entries, const Notes *notes,
                         Error *problems);
