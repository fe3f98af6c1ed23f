# Full fine-tuning of GLM-5.2 on 192 GB200. Add data.path=CHATS.jsonl.
# The settings are those of Megatron-Bridge's recipe.
cluster: {hardware: GB200, devices: 192}
model: {config: glm-5.2, weights: zai-org/GLM-5.2}
train: {seq_len: 8192, global_batch: 8, micro_batch: 1, recompute: full}
loss: {mtp: 0.1, indexer: 0.001}
optimizer: {lr: 5e-6, min_lr_ratio: 0, warmup: 10, weight_decay: 0.033, router_bias_rate: 0}
parallel: {pp: 6, ep: 32, cp: 4, domain: 64, layout: "Et*14|(t*12|)*4t*16mL"}
