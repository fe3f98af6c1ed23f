# DeepSeek-V2: 236B parameters, with softmax routing and no router bias.
extends: deepseek-v3
model_type: deepseek_v2
vocab_size: 102400
hidden_size: 5120
num_hidden_layers: 60
first_k_dense_replace: 1
intermediate_size: 12288
rope_parameters: {mscale: 0.707, mscale_all_dim: 0.707}
n_routed_experts: 160
num_experts_per_tok: 6
n_shared_experts: 2
topk_group: 3
topk_method: group_limited_greedy
moe_intermediate_size: 1536
routed_scaling_factor: 16
aux_loss_alpha: 0.001
num_nextn_predict_layers: 0
bos_token_id: 100000
eos_token_id: 100001
