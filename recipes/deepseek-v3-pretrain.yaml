# DeepSeek-V3 pre-training on 1,024 H100. Add data.path=FILE and data.tokenizer.
# The settings are those of Megatron-Bridge's deepseek_v3_pretrain_1024gpu_h100_bf16_config.
# On H100, an NVLink domain is one host, so parallel.domain keeps its default.
cluster: {hardware: H100, devices: 1024}
model: {config: deepseek-v3, initializer_range: 0.006}
train: {steps: 1000000, seq_len: 4096, global_batch: 4096, micro_batch: 1}
loss: {mtp: 0.1, balance: 1e-4}
optimizer:
  state: bf16
  lr: 3e-4
  min_lr_ratio: 0.1
  warmup: 2000
  weight_decay: 0.033
  router_bias_rate: 1e-3
parallel: {tp: 2, pp: 16, ep: 64, layout: "Et*4|(t*4|)*14tmL"}
eval: {every: 2000}
checkpoint: {every: 2000}
