# Two steps of GLM-5.1's first layers at full width, on 8 TPU7x devices.
# The settings are those of MaxText's sanity run, except that MaxText all-gathers a layer's experts,
# whereas this recipe dispatches tokens to them. MaxText's run trained nothing, so its published memory
# covers only the weights and optimizer state: 6 bytes per parameter, divided among the devices. This
# recipe does train, so it needs more memory.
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
