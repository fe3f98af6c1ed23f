# Llama-3.1-70B.
extends: llama-3.1-8b
hidden_size: 8192
num_hidden_layers: 80
intermediate_size: 28672
num_attention_heads: 64
