# GLM-5.2, with every kind of layer, at a sixteenth of its width, for a laptop.
# To train on text, add data.path=FILE.
model:
  config: glm-5.2
  num_hidden_layers: 6 # layers 0 (dense) to 3 share one indexer, and layers 4 and 5 share another
  first_k_dense_replace: 1
  index_skip_topk_offset: 1
  vocab_size: 4096
  pad_token_id: null
  hidden_size: 384
  intermediate_size: 768
  moe_intermediate_size: 128
  n_routed_experts: 16
  num_attention_heads: 4
  q_lora_rank: 128
  kv_lora_rank: 128
  qk_nope_head_dim: 48
  qk_rope_head_dim: 16
  v_head_dim: 64
  index_n_heads: 2
  index_head_dim: 32
  index_topk: 128
data: {mock: true}
train: {steps: 20, seq_len: 512, global_batch: 4}
