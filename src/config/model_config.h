// A model's shape. Fields have the names of their config.json keys. A size is 0, and a flag is
// false, if the model has no such part: kv_lora_rank without multi-head latent attention (MLA),
// head_dim without grouped-query attention (GQA), and n_routed_experts in a dense model.
#pragma once

#include "config/setting.h"

typedef enum { ROPE_DEFAULT, ROPE_YARN, ROPE_LINEAR, ROPE_LLAMA3 } RopeType;
typedef enum { SCORING_SIGMOID, SCORING_SOFTMAX } Scoring;
typedef enum { TOPK_NOAUX_TC, TOPK_GREEDY, TOPK_GROUP_LIMITED_GREEDY } TopkMethod;
typedef enum { INDEXER_FULL, INDEXER_SHARED } IndexerType;
typedef enum { MLP_DENSE, MLP_SPARSE } MlpType;

// The RoPE scaling keys. An absent key is stored as its minimum minus 1, which is 0 or less.
typedef struct {
    double factor;
    int64_t original_max_position_embeddings;                              // yarn and llama3
    double beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor; // yarn
    double low_freq_factor, high_freq_factor;                              // llama3
} RopeScaling;

typedef struct {
    ModelType model_type;
    int64_t vocab_size, hidden_size, num_hidden_layers, intermediate_size;
    bool tie_word_embeddings, mlp_bias;
    int64_t first_k_dense_replace, decoder_sparse_step;
    IntegerList mlp_only_layers;
    IntegerList mlp_layer_types; // an MlpType for each layer
    double rms_norm_eps, latent_norm_eps, initializer_range;

    int64_t num_attention_heads, num_key_value_heads;

    int64_t head_dim;
    bool attention_bias;   // as in config.json; with the model type, it decides the next two
    bool qkv_bias, o_bias; // biases on q_proj, k_proj and v_proj, and a bias on o_proj
    bool use_qk_norm;      // an RMSNorm on each query head and key head, before RoPE

    int64_t kv_lora_rank;
    int64_t q_lora_rank; // 0 if queries are not compressed
    int64_t qk_nope_head_dim, qk_rope_head_dim, v_head_dim;
    int64_t qk_head_dim; // unused, but must equal qk_nope_head_dim + qk_rope_head_dim

    int64_t rotary_dim; // RoPE rotates the first rotary_dim columns of a GQA head
    double rope_theta, partial_rotary_factor;
    RopeType rope_type;
    RopeScaling rope_scaling;
    bool rope_interleave;
    int64_t max_position_embeddings;

    // These are read only to refuse a model in which some layer has a sliding window.
    int64_t sliding_window, max_window_layers;
    bool use_sliding_window;
    StringList layer_types;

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
    return model_type_is_among(model->model_type, INDEXER_TYPES);
}

static inline bool model_has_mla(const ModelConfig *model) {
    return model_type_is_among(model->model_type, MLA_TYPES);
}

static inline bool layer_has_indexer(const ModelConfig *model, int64_t layer) {
    return model_has_indexer(model) && model->indexer_types.items[layer] == INDEXER_FULL;
}

static inline int64_t leading_dense_layers(const ModelConfig *model) {
    int64_t count = 0;
    while (count < model->num_hidden_layers && model->mlp_layer_types.items[count] == MLP_DENSE)
        count++;
    return count;
}

// Returns the config as transformers interprets it: for most model types, transformers hard-codes
// the RoPE layouts and the router's scoring and top-k method. The result shares `model`'s lists.
ModelConfig model_as_transformers_reads(const ModelConfig *model);

// Fills in the per-layer lists and the values that follow from others, and checks that the shapes
// fit together. Each problem is added to `problems`; see problems_add().
void model_config_derive(ModelConfig *model, const Entries *entries, const Notes *notes,
                         Error *problems);
