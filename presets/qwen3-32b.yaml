# Qwen3-32B.
extends: qwen3-8b
hidden_size: 5120
num_hidden_layers: 64
intermediate_size: 25600
num_attention_heads: 64
