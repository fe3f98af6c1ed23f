# DeepSeek-V2-Lite: 16B parameters, with no query compression and no group-limited routing.
extends: deepseek-v2
hidden_size: 2048
num_hidden_layers: 27
intermediate_size: 10944
num_attention_heads: 16
q_lora_rank: null
n_routed_experts: 64
n_group: 1
topk_group: 1
topk_method: greedy
moe_intermediate_size: 1408
routed_scaling_factor: 1
