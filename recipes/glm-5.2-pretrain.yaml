# GLM-5.2 pre-training on 192 GB200. Add data.path=FILE, data.tokenizer and train.steps.
# The settings are those of Megatron-Bridge's recipe. That recipe runs for only 100 steps and has no
# expert load balancing, so for a long run, add optimizer.router_bias_rate=1e-3. Each pipeline stage
# begins with a layer that has its own indexer.
cluster: {hardware: GB200, devices: 192}
model: {config: glm-5.2}
train: {seq_len: 4096, global_batch: 1024, micro_batch: 1, recompute: full}
loss: {mtp: 0.1, indexer: 0.001}
optimizer:
  gradients: bf16
  lr: 3e-4
  min_lr_ratio: 0.1
  warmup: 40
  weight_decay: 0.033
  router_bias_rate: 0
parallel: {pp: 6, ep: 32, domain: 64, layout: "Et*14|t*16|(t*12|)*3t*12mL"}
