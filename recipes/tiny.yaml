# A byte-level GLM-5.2 that learns a megabyte of text in minutes. Add data.path=FILE.
model:
  config: glm-5.2-tiny
train:
  steps: 1500
  seq_len: 128
  global_batch: 16
optimizer:
  lr: 3e-3
  schedule: wsd
  warmup: 0.05
  decay: 0.4
