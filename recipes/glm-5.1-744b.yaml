# The glm-5.1-sanity recipe with all of GLM-5.1's 78 layers, on 128 TPU7x devices.
# No run of this size is published. 128 devices is the smallest power of two on which Moxie's plan fits.
extends: glm-5.1-sanity
cluster: {devices: 128}
model: {num_hidden_layers: 78}
parallel: {ep: 128}
