# Qwen3-8B: a dense model with grouped-query attention and QK norm.
model_type: qwen3
vocab_size: 151936
hidden_size: 4096
num_hidden_layers: 36
intermediate_size: 12288
rms_norm_eps: 1e-6
num_attention_heads: 32
num_key_value_heads: 8
head_dim: 128
rope_theta: 1000000
max_position_embeddings: 40960
bos_token_id: 151643
eos_token_id: 151645
