# GLM-4.7-Flash: 30B parameters, with dense attention and GLM-5's head dimensions.
extends: glm-5
model_type: glm4_moe_lite
hidden_size: 2048
num_hidden_layers: 47
first_k_dense_replace: 1
intermediate_size: 10240
num_attention_heads: 20
q_lora_rank: 768
n_routed_experts: 64
num_experts_per_tok: 4
moe_intermediate_size: 1536
routed_scaling_factor: 1.8
