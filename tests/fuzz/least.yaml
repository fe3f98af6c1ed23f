# A model of a dozen tensors, so that its files are small and a step is quick.
model:
  config: deepseek-v3
  vocab_size: 256
  hidden_size: 2
  intermediate_size: 2
  num_hidden_layers: 1
  num_attention_heads: 1
  q_lora_rank: null
  kv_lora_rank: 2
  qk_nope_head_dim: 2
  qk_rope_head_dim: 2
  v_head_dim: 2
  num_nextn_predict_layers: 0
  bos_token_id: null
data: {mock: true}
train: {steps: 4, seq_len: 4, global_batch: 2, threads: 1}
checkpoint: {background: false}
log: {tensorboard: false}
