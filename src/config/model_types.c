#include "config/model_types.h"

// The defaults in this file are those of transformers' config classes. One exception is
// aux_loss_alpha, the weight of the load-balancing loss: DeepSeek-V3 was trained with 1e-4,
// although its config.json leaves the key out. The others are the token ids and the number of MTP
// layers, which default to none in Moxie.
#define DEEPSEEK_V3_DEFAULTS                                                                   \
    "vocab_size: 129280, hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61, " \
    "num_attention_heads: 128, q_lora_rank: 1536, qk_nope_head_dim: 128, v_head_dim: 128, "    \
    "n_group: 8, topk_group: 4, rms_norm_eps: 1e-6, aux_loss_alpha: 1e-4"

#define QWEN_DEFAULTS                                                               \
    "vocab_size: 151936, num_attention_heads: 32, max_position_embeddings: 32768, " \
    "rms_norm_eps: 1e-6, use_sliding_window: false, sliding_window: 4096"

#define DENSE_QWEN_DEFAULTS                                                                \
    QWEN_DEFAULTS ", hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, " \
                  "num_key_value_heads: 32"

const ModelTypeInfo MODEL_TYPES[MODEL_TYPE_COUNT] = {
    [GLM_MOE_DSA] = {"GlmMoeDsa", "{}"},
    [DEEPSEEK_V32] = {"DeepseekV32", "{" DEEPSEEK_V3_DEFAULTS ", max_position_embeddings: 163840, "
                                     "index_n_heads: 64, indexer_rope_interleave: false}"},
    [DEEPSEEK_V3] = {"DeepseekV3", "{" DEEPSEEK_V3_DEFAULTS ", max_position_embeddings: 4096}"},
    [KIMI_K2] = {"DeepseekV3", "{" DEEPSEEK_V3_DEFAULTS ", max_position_embeddings: 4096}"},
    [GLM4_MOE_LITE] = {"Glm4MoeLite",
                       "{hidden_size: 2048, intermediate_size: 10240, moe_intermediate_size: 1536, "
                       "num_hidden_layers: 47, first_k_dense_replace: 1, num_attention_heads: 20, "
                       "q_lora_rank: 768, n_routed_experts: 64, num_experts_per_tok: 4, "
                       "routed_scaling_factor: 1.8}"},
    [DEEPSEEK_V2] =
        {"DeepseekV2",
         "{vocab_size: 102400, hidden_size: 4096, intermediate_size: 11008, "
         "moe_intermediate_size: 1407, num_hidden_layers: 32, first_k_dense_replace: 0, "
         "num_attention_heads: 32, q_lora_rank: 1536, qk_nope_head_dim: 128, v_head_dim: 128, "
         "n_routed_experts: 64, n_shared_experts: 2, num_experts_per_tok: 6, "
         "routed_scaling_factor: 1, norm_topk_prob: false, scoring_func: softmax, "
         "topk_method: greedy, rms_norm_eps: 1e-6, max_position_embeddings: 2048}"},
    [GLM4_MOE] = {"Glm4Moe",
                  "{vocab_size: 151552, hidden_size: 4096, intermediate_size: 10944, "
                  "moe_intermediate_size: 1408, num_hidden_layers: 46, first_k_dense_replace: 1, "
                  "num_attention_heads: 96, num_key_value_heads: 8, n_routed_experts: 128, "
                  "routed_scaling_factor: 1, max_position_embeddings: 131072, "
                  "rope_parameters: {partial_rotary_factor: 0.5}}"},
    [LLAMA] = {"Llama", "{vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, "
                        "num_hidden_layers: 32, num_attention_heads: 32, rms_norm_eps: 1e-6, "
                        "max_position_embeddings: 2048}"},
    [QWEN2] = {"Qwen2", "{" DENSE_QWEN_DEFAULTS "}"},
    [QWEN3] = {"Qwen3", "{" DENSE_QWEN_DEFAULTS ", head_dim: 128}"},
    [QWEN3_MOE] = {"Qwen3Moe",
                   "{" QWEN_DEFAULTS ", hidden_size: 2048, intermediate_size: 6144, "
                   "moe_intermediate_size: 768, num_hidden_layers: 24, num_key_value_heads: 4, "
                   "n_routed_experts: 128, norm_topk_prob: false, aux_loss_alpha: 1e-3}"},
};
