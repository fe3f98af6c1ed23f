# `moxie verify check` computes all of this again, but for title, summary and claims.convergence.
format: moxie-card
version: 2
title: deepseek-v3-laptop
summary: The shipped recipe deepseek-v3-laptop, on a CPU. The reference logits are those of transformers 5.27.1 in FP32, with ties in top-k going to the earliest key.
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
  - performance_bf16
  - performance_mxfp8
  failed: []
  unverified: []
model:
  model_type: deepseek_v3
  parameters: 30015840
  layers: 4
  latent_norm_eps: 1.0e-06
  recipe_sha256: d522bb604c0d371f9165aa0be1fb28de3eeec0f897060737c02f2ec01386f6ae
  differences:
  - mock data
  - model.vocab_size is 4096, not 129280
  - model.hidden_size is 448, not 7168
  - model.num_hidden_layers is 4, not 61
  - model.intermediate_size is 1152, not 18432
  - model.first_k_dense_replace was 3
  - model.num_attention_heads is 8, not 128
  - model.q_lora_rank is 96, not 1536
  - model.kv_lora_rank is 128, not 512
  - model.qk_nope_head_dim is 32, not 128
  - model.qk_rope_head_dim is 16, not 64
  - model.v_head_dim is 32, not 128
  - model.n_routed_experts is 32, not 256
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
      tensors_in: 459
      tensors_out: 459
      tensors_unchanged: 459
    recipe_sha256: d522bb604c0d371f9165aa0be1fb28de3eeec0f897060737c02f2ec01386f6ae
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:01Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model train.steps=1 optimizer.lr=0 optimizer.router_bias_rate=0 checkpoint.every=1 out=round_trip-run
    - moxie export round_trip-run round_trip-export
    evidence: evidence/round_trip
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are those of 20 steps of pre-training
  forward_match:
    status: verified
    criteria:
      each sequence has the reference's next token: true
      the logits' cosine is at least 0.99: true
      their relative error is at most 0.001: true
    figures:
      reference: f597f3a30549e2f8
      precision: fp32
      sequences: 2
      positions: 384
      same_top_token: 384
      cosine: 1
      relative_error: 9.07325e-07
    recipe_sha256: d522bb604c0d371f9165aa0be1fb28de3eeec0f897060737c02f2ec01386f6ae
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:13Z"
    commands:
    - moxie probe recipe.yaml precision=fp32 loss.mtp=0 mtp.depth=null --batch given-reference/transformers.safetensors --out forward_match-logits.safetensors
    evidence: evidence/forward_match
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are the initial ones, from train.seed
  inference:
    status: verified
    criteria:
      two processes decode the same tokens: true
      a whole forward pass, with the same random draws, chooses each of them: true
    figures:
      prompt_tokens: 32
      new_tokens: 32
      text: 'a i t '
      agreeing_tokens: 32
    recipe_sha256: d522bb604c0d371f9165aa0be1fb28de3eeec0f897060737c02f2ec01386f6ae
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:14Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --no-model-defaults --temperature 1 --seed 0 --max-tokens 32
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --no-model-defaults --temperature 1 --seed 0 --max-tokens 32
    - moxie probe recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --batch inference-batch.safetensors --out inference-logits.safetensors
    evidence: evidence/inference
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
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
      first_lm_loss: 8.33781
      last_lm_loss: 3.30247
      first_mtp_loss: 8.44782
      last_mtp_loss: 3.933
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      held_out_loss_before: 8.39309
      held_out_loss: 3.33429
    recipe_sha256: f8229bf74fb6fe17719c3adafb1dab09dcedd570580f69fd85dcb3ffd3129e56
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:12Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=pretrain-before
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    evidence: evidence/pretrain
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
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
      first_lm_loss: 8.33781
      last_lm_loss: 3.30247
      first_mtp_loss: 8.44782
      last_mtp_loss: 3.933
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      stopped_after: 10
      largest_difference: 0
    recipe_sha256: f8229bf74fb6fe17719c3adafb1dab09dcedd570580f69fd85dcb3ffd3129e56
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:27Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 train.stop_after=10 out=resume-run
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=resume-run
    evidence: evidence/resume
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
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
      first_lm_loss: 5.02414
      last_lm_loss: 2.28769
      first_mtp_loss: 5.20019
      last_mtp_loss: 3.40268
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      held_out_loss_before: 5.67894
      held_out_loss: 2.2059
    recipe_sha256: "8735ea0f5c1db50b98aa5236da69cee4199fcac2f25046974bc6800e68fc6bd2"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:33Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=sft-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=10 checkpoint.every=0 out=sft-run
    evidence: evidence/sft
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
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
      first_lm_loss: 3.32571
      last_lm_loss: 3.08524
      first_mtp_loss: 3.91368
      last_mtp_loss: 3.27928
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      held_out_loss_before: 3.28879
      held_out_loss: 3.01334
    recipe_sha256: a08ad6c894998d715458103c852ef73b5d95286328db53a6393a36bde4ebed81
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:38Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 train.seq_len=2048 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=long_context-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=5 train.seq_len=2048 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 out=long_context-run
    evidence: evidence/long_context
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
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
      first_lm_loss: 5.02414
      last_lm_loss: 5.11562
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 208596224
      held_out_loss_before: 5.67894
      held_out_loss: 5.17645
      tensors_in: 459
      tensors_out: 459
      tensors_unchanged: 459
    recipe_sha256: de7c15871e138ddcfdb15b52eda7afc295edd53603e691780822c5d49e4ac277
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:04:42Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=1 loss.mtp=0 mtp.depth=null optimizer.lr=0 optimizer.router_bias_rate=0 checkpoint.every=0 out=lora-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=10 loss.mtp=0 mtp.depth=null lora.rank=8 checkpoint.every=10 out=lora-run
    - moxie export lora-run lora-export --adapters none
    evidence: evidence/lora
    differences:
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
    - model.moe_intermediate_size is 128, not 2048
    - the weights are those of 20 steps of pre-training
    - train.steps is 10, not 20
    - loss.mtp is 0, not 0.1
    - generated chats
  performance_bf16:
    status: verified
    criteria:
      it is the card's recipe, untuned, in BF16: true
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: bf16
      step_time_s: 0.553421
      tokens_per_s: 3700.62
      tokens_per_s_per_device: 3700.62
      model_tflops_per_device: 0.316571
      spread: 0.0453087
      tokens_per_step: 2048
      flops_per_token: 85545400
      flops_convention: 'Megatron-Bridge''s for dense attention: not absorbed, and causal; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.41527
      last_lm_loss: 8.38995
      first_mtp_loss: 8.38884
      last_mtp_loss: 8.41518
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.565959
          tokens_per_s: 3618.64
          tokens_per_s_per_device: 3618.64
          model_tflops_per_device: 0.309558
        run-2:
          step_time_s: 0.540884
          tokens_per_s: 3786.39
          tokens_per_s_per_device: 3786.39
          model_tflops_per_device: 0.323909
    recipe_sha256: "79237753ef47e13bbbe839e92cd248e0d8f7b6d1d8e8d289b375045b3e5dc370"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:05:05Z"
    commands:
    - moxie train recipe.yaml precision=bf16 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_bf16-1
    - moxie train recipe.yaml precision=bf16 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_bf16-2
    evidence: evidence/performance_bf16
    differences:
    - mock data
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
    - model.moe_intermediate_size is 128, not 2048
    - only the first 20 steps
  performance_mxfp8:
    status: verified
    criteria:
      it is the card's recipe, untuned, in MXFP8: true
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: mxfp8
      step_time_s: 0.561943
      tokens_per_s: 3644.49
      tokens_per_s_per_device: 3644.49
      model_tflops_per_device: 0.31177
      spread: 0.0245533
      tokens_per_step: 2048
      flops_per_token: 85545400
      flops_convention: 'Megatron-Bridge''s for dense attention: not absorbed, and causal; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.41437
      last_lm_loss: 8.38988
      first_mtp_loss: 8.3901
      last_mtp_loss: 8.41556
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 704673536
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.555045
          tokens_per_s: 3689.79
          tokens_per_s_per_device: 3689.79
          model_tflops_per_device: 0.315645
        run-2:
          step_time_s: 0.568842
          tokens_per_s: 3600.3
          tokens_per_s_per_device: 3600.3
          model_tflops_per_device: 0.307989
    recipe_sha256: "356cfaf4ff1cfc61536609f71c4b57b9cf4baf7598346fdddfafc4076162f93c"
    commit: "103ed77ff290e9e715722d9b342c4d76ce4f3055"
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T10:05:28Z"
    commands:
    - moxie train recipe.yaml precision=mxfp8 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-1
    - moxie train recipe.yaml precision=mxfp8 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-2
    evidence: evidence/performance_mxfp8
    differences:
    - mock data
    - model.vocab_size is 4096, not 129280
    - model.hidden_size is 448, not 7168
    - model.num_hidden_layers is 4, not 61
    - model.intermediate_size is 1152, not 18432
    - model.first_k_dense_replace was 3
    - model.num_attention_heads is 8, not 128
    - model.q_lora_rank is 96, not 1536
    - model.kv_lora_rank is 128, not 512
    - model.qk_nope_head_dim is 32, not 128
    - model.qk_rope_head_dim is 16, not 64
    - model.v_head_dim is 32, not 128
    - model.n_routed_experts is 32, not 256
    - model.moe_intermediate_size is 128, not 2048
    - only the first 20 steps
tuning: {}
