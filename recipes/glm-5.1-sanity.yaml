# Two steps of GLM-5.1's first layers at true width, on 8 TPU7x devices.
# The settings are those of MaxText's sanity run, but that gathers a layer's experts, where this sends
# tokens to them. MaxText's run trained nothing, so its published memory is the state alone: 6 bytes
# a parameter, divided over the devices. This one trains, and so needs more.
cluster: {hardware: TPU7x-core, devices: 8}
model:
  config: glm-5.1
  num_hidden_layers: 4
data: {mock: true}
train: {steps: 2, seq_len: 1024, micro_batch: 1, recompute: full}
loss: {mtp: 0, indexer: 0}
optimizer: {state: lean, lr: 3e-5, warmup: 0.1, router_bias_rate: 0}
parallel: {ep: 8, domain: 18432, shard: parameters}
checkpoint: {every: 0}
