# Two steps of GLM-5.1's first layers at true width, on 8 TPU7x devices.
# MaxText's sanity run has 6 bytes of state a parameter, all divided over the devices, and so has
# this. It gathers a layer's experts, though, where this sends tokens to them.
cluster: {hardware: TPU7x-core, devices: 8}
model:
  config: glm-5.1
  num_hidden_layers: 4
data: {mock: true}
train: {steps: 2, seq_len: 1024, micro_batch: 1, recompute: full}
loss: {mtp: 0, indexer: 0}
optimizer: {state: lean, lr: 3e-5}
parallel: {ep: 8, shard: parameters}
checkpoint: {every: 0}
