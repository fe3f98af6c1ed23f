# DeepSeek-V3.2, which adds sparse attention, at a sixteenth of its width.
extends: deepseek-v3-laptop
model: {config: deepseek-v3.2, index_n_heads: 4, index_head_dim: 32, index_topk: 128}
