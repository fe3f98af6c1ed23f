# Kimi-K2: 1T parameters. DeepSeek-V3's architecture with more experts and fewer heads.
extends: deepseek-v3
model_type: kimi_k2
vocab_size: 163840
first_k_dense_replace: 1
num_attention_heads: 64
max_position_embeddings: 131072
rope_parameters: {rope_theta: 50000, factor: 32, beta_fast: 1}
n_routed_experts: 384
n_group: 1
topk_group: 1
routed_scaling_factor: 2.827
aux_loss_alpha: 0.001
num_nextn_predict_layers: 0
bos_token_id: 163584
eos_token_id: 163585
