# LoRA on GLM-5.2's attention, on 192 GB200. Add data.path=CHATS.jsonl and train.steps.
# The sizes, layout, rank and rate are those of Megatron-Bridge's recipe.
cluster: {hardware: GB200, devices: 192}
model: {config: glm-5.2, weights: zai-org/GLM-5.2}
lora: {rank: 8, alpha: 16, targets: [attention]}
train: {seq_len: 2048, global_batch: 32, micro_batch: 1, recompute: full}
optimizer: {lr: 1e-4, warmup: 10}
parallel: {pp: 6, ep: 32, layout: "Et*14|(t*12|)*4t*16L"}
