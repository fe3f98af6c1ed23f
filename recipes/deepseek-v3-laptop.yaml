# DeepSeek-V3, with its grouped routing and MTP, at a sixteenth of its width.
# To train on text, add data.path=FILE.
model:
  config: deepseek-v3
  num_hidden_layers: 4
  first_k_dense_replace: 1
  vocab_size: 4096
  hidden_size: 448
  intermediate_size: 1152
  moe_intermediate_size: 128
  n_routed_experts: 32
  num_attention_heads: 8
  q_lora_rank: 96
  kv_lora_rank: 128
  qk_nope_head_dim: 32
  qk_rope_head_dim: 16
  v_head_dim: 32
data: {mock: true}
train: {steps: 20, seq_len: 512, global_batch: 4}
