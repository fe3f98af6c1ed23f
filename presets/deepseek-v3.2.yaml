# DeepSeek-V3.2: DeepSeek-V3 with an indexer on every layer.
extends: deepseek-v3
model_type: deepseek_v32
index_n_heads: 64
index_head_dim: 128
index_topk: 2048
indexer_rope_interleave: false
