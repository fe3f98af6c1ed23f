# Llama-3.1-8B: a dense model with grouped-query attention and Llama 3's RoPE scaling.
model_type: llama
vocab_size: 128256
hidden_size: 4096
num_hidden_layers: 32
intermediate_size: 14336
rms_norm_eps: 1e-5
num_attention_heads: 32
num_key_value_heads: 8
head_dim: 128
max_position_embeddings: 131072
rope_parameters:
  rope_type: llama3
  rope_theta: 500000
  factor: 8
  original_max_position_embeddings: 8192
  low_freq_factor: 1
  high_freq_factor: 4
bos_token_id: 128000
eos_token_id: 128001
