# Qwen3-0.6B, with tied embeddings.
extends: qwen3-8b
hidden_size: 1024
num_hidden_layers: 28
intermediate_size: 3072
tie_word_embeddings: true
num_attention_heads: 16
