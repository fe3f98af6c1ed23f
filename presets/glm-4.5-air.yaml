# GLM-4.5-Air: 106B parameters, with grouped-query attention and RoPE on half of each head.
model_type: glm4_moe
vocab_size: 151552
hidden_size: 4096
num_hidden_layers: 46
first_k_dense_replace: 1
intermediate_size: 10944
rms_norm_eps: 1e-5
num_attention_heads: 96
num_key_value_heads: 8
head_dim: 128
attention_bias: true
use_qk_norm: false
partial_rotary_factor: 0.5
rope_theta: 1000000
max_position_embeddings: 131072
n_routed_experts: 128
num_experts_per_tok: 8
n_shared_experts: 1
n_group: 1
topk_group: 1
moe_intermediate_size: 1408
routed_scaling_factor: 1
num_nextn_predict_layers: 1
pad_token_id: 151329
eos_token_id: [151329, 151336, 151338]
