# Full fine-tuning of GLM-5.2 on 192 GB200. Add data.path=CHATS.jsonl and train.steps.
# The sizes, layout and rates are those of Megatron-Bridge's recipe. The router's bias stays as
# released, since a batch of 8 sequences on one subject says little about the experts' load.
cluster: {hardware: GB200, devices: 192}
model: {config: glm-5.2, weights: zai-org/GLM-5.2}
train: {seq_len: 8192, global_batch: 8, micro_batch: 1, recompute: full}
loss: {mtp: 0.1, indexer: 0.001}
optimizer: {lr: 5e-6, warmup: 10, router_bias_rate: 0}
parallel: {pp: 6, ep: 32, cp: 4, layout: "Et*14|(t*12|)*4t*16mL"}
