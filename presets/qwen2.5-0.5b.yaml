# Qwen2.5-0.5B: a dense model with tied embeddings, and biases on the queries, keys and values.
model_type: qwen2
vocab_size: 151936
hidden_size: 896
num_hidden_layers: 24
intermediate_size: 4864
tie_word_embeddings: true
rms_norm_eps: 1e-6
num_attention_heads: 14
num_key_value_heads: 2
head_dim: 64
rope_theta: 1000000
max_position_embeddings: 32768
bos_token_id: 151643
eos_token_id: 151643
