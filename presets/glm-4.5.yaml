# GLM-4.5: 355B parameters. GLM-4.5-Air's architecture, with QK norm.
extends: glm-4.5-air
hidden_size: 5120
num_hidden_layers: 92
first_k_dense_replace: 3
intermediate_size: 12288
use_qk_norm: true
n_routed_experts: 160
moe_intermediate_size: 1536
routed_scaling_factor: 2.5
