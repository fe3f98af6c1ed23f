# The text model of Kimi-K2.5: Kimi-K2 with twice the context.
extends: kimi-k2
rms_norm_eps: 1e-5
max_position_embeddings: 262144
rope_parameters: {factor: 64, beta_fast: 32}
pad_token_id: 163839
