# LoRA on GLM-5.2's attention, on 192 GB200. Add data.path=CHATS.jsonl.
# The settings are those of Megatron-Bridge's recipe. As in that recipe, the MTP layer's attention has
# adapters too. The indexer is frozen, so its loss is reported but trains nothing.
cluster: {hardware: GB200, devices: 192}
model: {config: glm-5.2, weights: zai-org/GLM-5.2}
lora: {rank: 8, alpha: 16, targets: [attention]}
train: {seq_len: 2048, global_batch: 32, micro_batch: 1, recompute: full}
loss: {mtp: 0.1, indexer: 0.001}
optimizer: {lr: 1e-4, min_lr_ratio: 0, warmup: 10, weight_decay: 0.033}
parallel: {pp: 6, ep: 32, domain: 64, layout: "Et*14|(t*12|)*4t*16mL"}
