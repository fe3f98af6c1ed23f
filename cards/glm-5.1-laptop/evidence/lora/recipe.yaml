version: 2
storage: auto
precision: bf16
device: cpu
data:
  path: ["chats.jsonl"]
  weights: []
  format: auto
  field: null
  tokenizer: "model"
  chat: "auto"
  isolate_documents: false
  cache_gib: 20
  mock: false
  validation: 0.05
  too_long: auto
  ignore_keys: []
  version: 2
train:
  steps: 10
  seq_len: 512
  global_batch: 4
  micro_batch: 4
  seed: 1234
  threads: null
  backend: "auto"
  recompute: none
  attention: auto
  repeatable: true
  force_balance: false
  max_skipped: 5
  max_diverged: 100
loss:
  mtp: 0
  indexer: 0
  balance: 0
  chunk: 512
indexer:
  dense_steps: 0
  warmup_steps: 0
lora:
  rank: 8
  alpha: 16
  targets: [attention, mlp, experts]
optimizer:
  name: adamw
  state: fp32
  gradients: fp32
  lr: 0.0003
  schedule: cosine
  warmup: 0.02
  min_lr_ratio: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1
parallel:
  tp: 1
  cp: 1
  pp: 1
  vp: null
  ep: 1
  shard: optimizer
  timeout: 600
cluster:
  hardware: null
  devices: null
proxy:
  differences:
  - "model.vocab_size was 154880"
  - "model.hidden_size was 6144"
  - "model.num_hidden_layers was 78"
  - "model.intermediate_size was 12288"
  - "model.first_k_dense_replace was 3"
  - "model.num_attention_heads was 64"
  - "model.q_lora_rank was 2048"
  - "model.kv_lora_rank was 512"
  - "model.qk_nope_head_dim was 192"
  - "model.qk_rope_head_dim was 64"
  - "model.v_head_dim was 256"
  - "model.index_n_heads was 32"
  - "model.index_head_dim was 128"
  - "model.index_topk was 2048"
  - "model.n_routed_experts was 256"
  - "model.moe_intermediate_size was 2048"
eval:
  every: 250
  sequences: 2
checkpoint:
  every: 10
  keep: 3
  background: auto
log:
  every: 10
  expert_load_every: 1
  tensorboard: true
  flush_seconds: 30
lease:
  seconds: 60
superseded:
- "data.mock=true"
- "train.steps=20"
- "loss.mtp=0.1"
- "loss.indexer=0.001"
- "mtp.depth=1"
- "lora.rank=0"
- "checkpoint.every=500"
model:
  config: "none"
  weights: "model"
  model_type: glm_moe_dsa
  vocab_size: 4096
  hidden_size: 384
  num_hidden_layers: 4
  intermediate_size: 768
  mlp_layer_types: [dense, sparse, sparse, sparse]
  rms_norm_eps: 1.0e-05
  latent_norm_eps: 1.0e-05
  initializer_range: 0.02
  num_attention_heads: 4
  q_lora_rank: 128
  kv_lora_rank: 128
  qk_nope_head_dim: 48
  qk_rope_head_dim: 16
  v_head_dim: 64
  rope_interleave: true
  max_position_embeddings: 202752
  index_n_heads: 2
  index_head_dim: 32
  index_topk: 128
  indexer_rope_interleave: true
  indexer_types: [full, full, full, full]
  n_routed_experts: 16
  num_experts_per_tok: 8
  n_shared_experts: 1
  moe_intermediate_size: 128
  n_group: 1
  topk_group: 1
  norm_topk_prob: true
  routed_scaling_factor: 2.5
  num_nextn_predict_layers: 1
  pad_token_id: null
  bos_token_id: null
  eos_token_id: [154820, 154827, 154829]
  scoring_func: sigmoid
  topk_method: noaux_tc
  rope_parameters:
    rope_type: default
    rope_theta: 1000000
