version: 2
storage: auto
precision: bf16
device: cpu
data:
  path: ["text.txt"]
  weights: []
  format: auto
  field: null
  columns: []
  tokenizer: "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
  chat: "auto"
  isolate_documents: false
  cache_gib: 20
  mock: false
  validation: 0.05
  too_long: auto
  ignore_keys: []
  version: 2
train:
  steps: 1000
  seq_len: 256
  global_batch: 2
  micro_batch: 2
  seed: 1234
  threads: null
  backend: "auto"
  recompute: none
  repeatable: true
  max_skipped: 5
  max_diverged: 100
loss:
  chunk: 512
lora:
  rank: 0
optimizer:
  name: adamw
  state: fp32
  gradients: fp32
  lr: 5.0e-05
  schedule: cosine
  warmup: 0.02
  min_lr_ratio: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0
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
  differences: []
eval:
  every: 250
  sequences: 64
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
- "checkpoint.every=500"
model:
  config: "none"
  weights: "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
  model_type: llama
  vocab_size: 49152
  hidden_size: 576
  num_hidden_layers: 30
  intermediate_size: 1536
  mlp_bias: false
  tie_word_embeddings: true
  rms_norm_eps: 1.0e-05
  initializer_range: 0.041666666666666664
  num_attention_heads: 9
  num_key_value_heads: 3
  head_dim: 64
  attention_bias: false
  max_position_embeddings: 8192
  pad_token_id: 2
  bos_token_id: 1
  eos_token_id: [2]
  rope_parameters:
    rope_type: default
    rope_theta: 100000
