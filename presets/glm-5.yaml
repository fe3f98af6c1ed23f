# GLM-5 and GLM-5.1: 744B parameters, with an indexer on every layer.
model_type: glm_moe_dsa
vocab_size: 154880
hidden_size: 6144
num_hidden_layers: 78
first_k_dense_replace: 3
intermediate_size: 12288
rms_norm_eps: 1e-05
num_attention_heads: 64
q_lora_rank: 2048
kv_lora_rank: 512
qk_nope_head_dim: 192
qk_rope_head_dim: 64
v_head_dim: 256
rope_theta: 1000000
max_position_embeddings: 202752
index_n_heads: 32
index_head_dim: 128
index_topk: 2048
n_routed_experts: 256
num_experts_per_tok: 8
n_shared_experts: 1
moe_intermediate_size: 2048
routed_scaling_factor: 2.5
num_nextn_predict_layers: 1
pad_token_id: 154820
eos_token_id: [154820, 154827, 154829]
