version: 2
storage: auto
precision: bf16
device: cpu
data:
  path: ["text.txt"]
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
  steps: 5
  seq_len: 2048
  global_batch: 1
  micro_batch: 1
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
  mtp: 0.1
  balance: 0.0001
  chunk: 512
mtp:
  depth: 1
lora:
  rank: 0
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
  router_bias_rate: 0.001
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
  - "model.vocab_size was 129280"
  - "model.hidden_size was 7168"
  - "model.num_hidden_layers was 61"
  - "model.intermediate_size was 18432"
  - "model.first_k_dense_replace was 3"
  - "model.num_attention_heads was 128"
  - "model.q_lora_rank was 1536"
  - "model.kv_lora_rank was 512"
  - "model.qk_nope_head_dim was 128"
  - "model.qk_rope_head_dim was 64"
  - "model.v_head_dim was 128"
  - "model.n_routed_experts was 256"
  - "model.moe_intermediate_size was 2048"
eval:
  every: 250
  sequences: 2
checkpoint:
  every: 0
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
- "train.seq_len=512"
- "train.global_batch=4"
- "train.micro_batch=null"
- "checkpoint.every=500"
model:
  config: "none"
  weights: "model"
  model_type: deepseek_v3
  vocab_size: 4096
  hidden_size: 448
  num_hidden_layers: 4
  intermediate_size: 1152
  mlp_layer_types: [dense, sparse, sparse, sparse]
  rms_norm_eps: 1.0e-06
  latent_norm_eps: 1.0e-06
  initializer_range: 0.02
  num_attention_heads: 8
  q_lora_rank: 96
  kv_lora_rank: 128
  qk_nope_head_dim: 32
  qk_rope_head_dim: 16
  v_head_dim: 32
  rope_interleave: true
  max_position_embeddings: 163840
  n_routed_experts: 32
  num_experts_per_tok: 8
  n_shared_experts: 1
  moe_intermediate_size: 128
  n_group: 8
  topk_group: 4
  norm_topk_prob: true
  routed_scaling_factor: 2.5
  num_nextn_predict_layers: 1
  pad_token_id: null
  bos_token_id: 0
  eos_token_id: [1]
  scoring_func: sigmoid
  topk_method: noaux_tc
  rope_parameters:
    rope_type: yarn
    factor: 40
    original_max_position_embeddings: 4096
    beta_fast: 32
    beta_slow: 1
    mscale: 1
    mscale_all_dim: 1
    attention_factor: null
    rope_theta: 10000
