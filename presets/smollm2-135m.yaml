# SmolLM2-135M-Instruct: Llama's architecture with tied embeddings, small enough to tune on a laptop.
model_type: llama
vocab_size: 49152
hidden_size: 576
num_hidden_layers: 30
intermediate_size: 1536
tie_word_embeddings: true
rms_norm_eps: 1e-5
initializer_range: 0.041666666666666664
num_attention_heads: 9
num_key_value_heads: 3
head_dim: 64
rope_theta: 100000
max_position_embeddings: 8192
pad_token_id: 2
bos_token_id: 1
eos_token_id: 2
