# `moxie verify check` computes all of this again, but for title, summary and claims.convergence.
format: moxie-card
version: 2
title: glm-5.1-laptop
summary: The shipped recipe glm-5.1-laptop, on a CPU. The reference logits are those of transformers 5.27.1 in FP32, with ties in top-k going to the earliest key.
claims:
  convergence: false
  train_equivalent: false
  verified:
  - round_trip
  - forward_match
  - inference
  - pretrain
  - resume
  - sft
  - long_context
  - lora
  failed: []
  unverified:
  - performance_bf16
  - performance_mxfp8
model:
  model_type: glm_moe_dsa
  parameters: 15954560
  layers: 4
  latent_norm_eps: 1.0e-05
  recipe_sha256: "4cdc97d8abf3d93fa254895127e84c92c1e0a4129fbda0845b2485e912f5d547"
  differences:
  - mock data
  - model.vocab_size is 4096, not 154880
  - model.hidden_size is 384, not 6144
  - model.num_hidden_layers is 4, not 78
  - model.intermediate_size is 768, not 12288
  - model.first_k_dense_replace was 3
  - model.num_attention_heads is 4, not 64
  - model.q_lora_rank is 128, not 2048
  - model.kv_lora_rank is 128, not 512
  - model.qk_nope_head_dim is 48, not 192
  - model.qk_rope_head_dim is 16, not 64
  - model.v_head_dim is 64, not 256
  - model.index_n_heads is 2, not 32
  - model.index_head_dim is 32, not 128
  - model.index_topk is 128, not 2048
  - model.n_routed_experts is 16, not 256
  - model.moe_intermediate_size is 128, not 2048
setup:
  steps: 20
  repeats: 2
  long_context: 2048
  inputs: {}
items:
  round_trip:
    status: verified
    criteria:
      the export has the tensors that came in, in name, type, shape and every bit: true
    figures:
      tensors_in: 292
      tensors_out: 292
      tensors_unchanged: 292
    recipe_sha256: "4cdc97d8abf3d93fa254895127e84c92c1e0a4129fbda0845b2485e912f5d547"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:02:37Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model train.steps=1 optimizer.lr=0 optimizer.router_bias_rate=0 checkpoint.every=1 out=round_trip-run
    - moxie export round_trip-run round_trip-export
    evidence: evidence/round_trip
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are those of 20 steps of pre-training
  forward_match:
    status: verified
    criteria:
      each sequence has the reference's next token: true
      the logits' cosine is at least 0.99: true
      their relative error is at most 0.001: true
    figures:
      reference: ebdca5dcb5824c50
      precision: fp32
      sequences: 2
      positions: 384
      same_top_token: 384
      cosine: 1
      relative_error: 8.04128e-07
    recipe_sha256: "4cdc97d8abf3d93fa254895127e84c92c1e0a4129fbda0845b2485e912f5d547"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:02:48Z"
    commands:
    - moxie probe recipe.yaml precision=fp32 loss.mtp=0 mtp.depth=null --batch given-reference/transformers.safetensors --out forward_match-logits.safetensors
    evidence: evidence/forward_match
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are the initial ones, from train.seed
  inference:
    status: verified
    criteria:
      two processes decode the same tokens: true
      a whole forward pass, with the same random draws, chooses each of them: true
    figures:
      prompt_tokens: 160
      new_tokens: 32
      text: reoA�h
      agreeing_tokens: 32
    recipe_sha256: "4cdc97d8abf3d93fa254895127e84c92c1e0a4129fbda0845b2485e912f5d547"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:02:48Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --no-model-defaults --temperature 1 --seed 0 --max-tokens 32
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --no-model-defaults --temperature 1 --seed 0 --max-tokens 32
    - moxie probe recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --batch inference-batch.safetensors --out inference-logits.safetensors
    evidence: evidence/inference
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are those of 20 steps of pre-training
    - it decodes in FP32
  pretrain:
    status: verified
    criteria:
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      steps: 20
      first_lm_loss: 8.4041
      last_lm_loss: 3.97116
      first_mtp_loss: 8.3965
      last_mtp_loss: 4.48135
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      held_out_loss_before: 8.38719
      held_out_loss: 3.97347
    recipe_sha256: "06c3d2cdbd91ee81e38ec9473685caa51466b9fd29ea5c2e7abf1cf9dae09158"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:02:47Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=pretrain-before
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    evidence: evidence/pretrain
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - generated text
  resume:
    status: verified
    criteria:
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      a new process went on from step 10, and repeated no step: true
      it has an uninterrupted run's losses and gradient norms, bit for bit: true
    figures:
      steps: 20
      first_lm_loss: 8.4041
      last_lm_loss: 3.97116
      first_mtp_loss: 8.3965
      last_mtp_loss: 4.48135
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      stopped_after: 10
      largest_difference: 0
    recipe_sha256: "06c3d2cdbd91ee81e38ec9473685caa51466b9fd29ea5c2e7abf1cf9dae09158"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:03:00Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 train.stop_after=10 out=resume-run
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=resume-run
    evidence: evidence/resume
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - generated text
  sft:
    status: verified
    criteria:
      all 10 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      steps: 10
      first_lm_loss: 5.21061
      last_lm_loss: 3.24282
      first_mtp_loss: 5.45423
      last_mtp_loss: 3.99047
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      held_out_loss_before: 5.86675
      held_out_loss: 3.21188
    recipe_sha256: d96840d524a3b450d3f793f908cf682f32c4125ef8ba31265884afd703578911
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:03:06Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=sft-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=10 checkpoint.every=0 out=sft-run
    evidence: evidence/sft
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are those of 20 steps of pre-training
    - train.steps is 10, not 20
    - generated chats
  long_context:
    status: verified
    criteria:
      its sequences have 2048 tokens: true
      all 5 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      seq_len: 2048
      steps: 5
      first_lm_loss: 4.08733
      last_lm_loss: 3.73117
      first_mtp_loss: 4.48317
      last_mtp_loss: 3.87558
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      held_out_loss_before: 4.09445
      held_out_loss: 3.68235
    recipe_sha256: "605bdbea877be874be690c370ef92598c45c735692f8ac497b5bb16ddc80603d"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:03:09Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 train.seq_len=2048 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=long_context-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=5 train.seq_len=2048 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 out=long_context-run
    evidence: evidence/long_context
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are those of 20 steps of pre-training
    - train.steps is 5, not 20
    - train.seq_len is 2048, not 512
    - train.global_batch is 1, not 4
    - generated text
  lora:
    status: verified
    criteria:
      all 10 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
      with new adapters, step 1 has the base model's loss within 1%: true
      without the adapters, the export has the tensors that came in, in name, type, shape and every bit: true
    figures:
      rank: 8
      steps: 10
      first_lm_loss: 5.21061
      last_lm_loss: 5.35265
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 172634112
      held_out_loss_before: 5.86675
      held_out_loss: 5.46845
      tensors_in: 292
      tensors_out: 292
      tensors_unchanged: 292
    recipe_sha256: cfa0c75c87eabfa54159f86f2a15579fb0078ad85695fc7a525ac3353dc98e62
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:03:13Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=1 loss.mtp=0 mtp.depth=null loss.indexer=0 optimizer.lr=0 optimizer.router_bias_rate=0 checkpoint.every=0 out=lora-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=10 loss.mtp=0 mtp.depth=null loss.indexer=0 lora.rank=8 checkpoint.every=10 out=lora-run
    - moxie export lora-run lora-export --adapters none
    evidence: evidence/lora
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are those of 20 steps of pre-training
    - train.steps is 10, not 20
    - loss.mtp is 0, not 0.1
    - loss.indexer is 0, not 0.001
    - generated chats
  performance_bf16:
    status: unverified
    reason: its runs' step times differ by over 5%; time it again on a quiet machine
    criteria:
      it is the card's recipe, untuned, in BF16: true
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: bf16
      step_time_s: 0.488117
      tokens_per_s: 4195.72
      tokens_per_s_per_device: 4195.72
      model_tflops_per_device: 0.300628
      spread: 0.107909
      tokens_per_step: 2048
      flops_per_token: 71651100
      flops_convention: 'Megatron-Bridge''s for DSA: attention absorbed, over the selected keys, and the indexer; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.39776
      last_lm_loss: 8.40446
      first_mtp_loss: 8.39457
      last_mtp_loss: 8.40405
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.514453
          tokens_per_s: 3980.93
          tokens_per_s_per_device: 3980.93
          model_tflops_per_device: 0.285238
        run-2:
          step_time_s: 0.461781
          tokens_per_s: 4435
          tokens_per_s_per_device: 4435
          model_tflops_per_device: 0.317773
    recipe_sha256: a7cbff32e002d777b33c9af9371809fb07cafb8b029e16fb8c1a4a370ab5e168
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:03:33Z"
    commands:
    - moxie train recipe.yaml precision=bf16 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_bf16-1
    - moxie train recipe.yaml precision=bf16 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_bf16-2
    evidence: evidence/performance_bf16
    differences:
    - mock data
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - only the first 20 steps
  performance_mxfp8:
    status: unverified
    reason: its runs' step times differ by over 5%; time it again on a quiet machine
    criteria:
      it is the card's recipe, untuned, in MXFP8: true
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: mxfp8
      step_time_s: 0.502275
      tokens_per_s: 4077.45
      tokens_per_s_per_device: 4077.45
      model_tflops_per_device: 0.292154
      spread: 0.0526539
      tokens_per_step: 2048
      flops_per_token: 71651100
      flops_convention: 'Megatron-Bridge''s for DSA: attention absorbed, over the selected keys, and the indexer; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.39625
      last_lm_loss: 8.407
      first_mtp_loss: 8.39282
      last_mtp_loss: 8.40533
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 449366784
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.489052
          tokens_per_s: 4187.69
          tokens_per_s_per_device: 4187.69
          model_tflops_per_device: 0.300053
        run-2:
          step_time_s: 0.515499
          tokens_per_s: 3972.85
          tokens_per_s_per_device: 3972.85
          model_tflops_per_device: 0.284659
    recipe_sha256: "4d56576bce0877bc54c29386c39aed9842f7acfe0919aefea5499f0767084172"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:03:53Z"
    commands:
    - moxie train recipe.yaml precision=mxfp8 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-1
    - moxie train recipe.yaml precision=mxfp8 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-2
    evidence: evidence/performance_mxfp8
    differences:
    - mock data
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 4, not 78
    - model.intermediate_size is 768, not 12288
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 4, not 64
    - model.q_lora_rank is 128, not 2048
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 48, not 192
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 64, not 256
    - model.index_n_heads is 2, not 32
    - model.index_head_dim is 32, not 128
    - model.index_topk is 128, not 2048
    - model.n_routed_experts is 16, not 256
    - model.moe_intermediate_size is 128, not 2048
    - only the first 20 steps
tuning: {}
