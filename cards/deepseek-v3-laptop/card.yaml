# `moxie verify check` computes all of this again, but for title, summary and claims.convergence.
format: moxie-card
version: 1
title: deepseek-v3-laptop
summary: The shipped recipe deepseek-v3-laptop, on a CPU. The reference logits are those of transformers 5.17.0 in FP32, with ties in top-k going to the earliest key.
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
  recipe_sha256: d1e56bba7b229f7c0d6be4da785e3501bf84bbbfec19c01884df333b8cecbb7f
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
    recipe_sha256: d1e56bba7b229f7c0d6be4da785e3501bf84bbbfec19c01884df333b8cecbb7f
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:40:36Z"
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
      reference: "2f7ab5492a05e1ad"
      precision: fp32
      sequences: 2
      positions: 384
      same_top_token: 384
      cosine: 1
      relative_error: 9.07325e-07
    recipe_sha256: d1e56bba7b229f7c0d6be4da785e3501bf84bbbfec19c01884df333b8cecbb7f
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:40:50Z"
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
      text: s o l;
      agreeing_tokens: 32
    recipe_sha256: d1e56bba7b229f7c0d6be4da785e3501bf84bbbfec19c01884df333b8cecbb7f
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:40:50Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --temperature 1 --seed 0 --max-tokens 32
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --temperature 1 --seed 0 --max-tokens 32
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
      first_lm_loss: 8.36446
      last_lm_loss: 3.30896
      first_mtp_loss: 8.44336
      last_mtp_loss: 3.92538
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      held_out_loss_before: 8.36494
      held_out_loss: 3.36452
    recipe_sha256: "77932e8f8eb61886d0a4bf51698b49ca226e09cd96ef6ef0be39ac93d1406d83"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:40:48Z"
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
      first_lm_loss: 8.36446
      last_lm_loss: 3.30896
      first_mtp_loss: 8.44336
      last_mtp_loss: 3.92538
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      stopped_after: 10
      largest_difference: 0
    recipe_sha256: "77932e8f8eb61886d0a4bf51698b49ca226e09cd96ef6ef0be39ac93d1406d83"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:41:04Z"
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
      first_lm_loss: 5.04377
      last_lm_loss: 2.2424
      first_mtp_loss: 5.20465
      last_mtp_loss: 3.38796
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      held_out_loss_before: 5.24447
      held_out_loss: 2.13442
    recipe_sha256: "6e7d644beb51fdb3f189e95aba935fef22add7d1faad0fc284033500c5c44f43"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:41:10Z"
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
      first_lm_loss: 3.32114
      last_lm_loss: 3.09809
      first_mtp_loss: 3.89852
      last_mtp_loss: 3.27404
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      held_out_loss_before: 3.35033
      held_out_loss: 3.08017
    recipe_sha256: "63cf3dae28ac872de2f34441d1b228f68f6332dd651c2951c73b2d0a2a584de1"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:41:15Z"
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
      first_lm_loss: 5.04377
      last_lm_loss: 5.02997
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 208596224
      held_out_loss_before: 5.24447
      held_out_loss: 4.79238
      tensors_in: 459
      tensors_out: 459
      tensors_unchanged: 459
    recipe_sha256: "7cfa90eb4e70fa8a7fe0e27d86cad1d5ae9976ab3a220a978ebf7687013fc9ed"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:41:20Z"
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
      step_time_s: 0.57123
      tokens_per_s: 3585.25
      tokens_per_s_per_device: 3585.25
      model_tflops_per_device: 0.306701
      spread: 0.0152527
      tokens_per_step: 2048
      flops_per_token: 85545400
      flops_convention: 'Megatron-Bridge''s for dense attention: not absorbed, and causal; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.41527
      last_lm_loss: 8.38937
      first_mtp_loss: 8.38884
      last_mtp_loss: 8.41433
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 712658176
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.575586
          tokens_per_s: 3558.11
          tokens_per_s_per_device: 3558.11
          model_tflops_per_device: 0.30438
        run-2:
          step_time_s: 0.566874
          tokens_per_s: 3612.8
          tokens_per_s_per_device: 3612.8
          model_tflops_per_device: 0.309058
    recipe_sha256: "3fc708c7dbe7bc734830d42ece51c521d6ee2878a02d6008e373d73166080481"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:41:44Z"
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
      step_time_s: 0.598963
      tokens_per_s: 3419.24
      tokens_per_s_per_device: 3419.24
      model_tflops_per_device: 0.2925
      spread: 0.0434075
      tokens_per_step: 2048
      flops_per_token: 85545400
      flops_convention: 'Megatron-Bridge''s for dense attention: not absorbed, and causal; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.41437
      last_lm_loss: 8.38896
      first_mtp_loss: 8.3901
      last_mtp_loss: 8.41497
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 704673536
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.585964
          tokens_per_s: 3495.1
          tokens_per_s_per_device: 3495.1
          model_tflops_per_device: 0.29899
        run-2:
          step_time_s: 0.611963
          tokens_per_s: 3346.61
          tokens_per_s_per_device: 3346.61
          model_tflops_per_device: 0.286287
    recipe_sha256: "4d1220e73cad5dd6c09409f81419ae48284650bd67da2dbae0efd44278deae59"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:42:08Z"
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
