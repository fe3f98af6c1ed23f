# Llama-3.2-1B, with tied embeddings.
extends: llama-3.1-8b
hidden_size: 2048
num_hidden_layers: 16
intermediate_size: 8192
tie_word_embeddings: true
head_dim: 64
rope_parameters: {factor: 32}
