# The least model that has each kind of tensor, so that its files are small and a step is quick.
model:
  vocab_size: 256
  hidden_size: 2
  num_hidden_layers: 1
  first_k_dense_replace: 0
  num_attention_heads: 1
  q_lora_rank: 2
  kv_lora_rank: 2
  qk_nope_head_dim: 2
  qk_rope_head_dim: 2
  v_head_dim: 2
  index_n_heads: 1
  index_head_dim: 4
  index_topk: 2
  n_routed_experts: 2
  num_experts_per_tok: 1
  moe_intermediate_size: 2
  num_nextn_predict_layers: 0
data: {mock: true}
train: {steps: 4, seq_len: 4, global_batch: 2, threads: 1}
checkpoint: {background: false}
log: {tensorboard: false}
