# Qwen3-30B-A3B: Qwen3 with experts in every layer, softmax routing and no shared expert.
extends: qwen3-8b
model_type: qwen3_moe
hidden_size: 2048
num_hidden_layers: 48
intermediate_size: 6144
num_key_value_heads: 4
num_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 768
norm_topk_prob: true
router_aux_loss_coef: 0.001
