# `moxie verify check` computes all of this again, but for title, summary and claims.convergence.
format: moxie-card
version: 1
title: glm-5.1-laptop
summary: The shipped recipe glm-5.1-laptop, on a CPU. The reference logits are those of transformers 5.17.0 in FP32, with ties in top-k going to the earliest key.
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
  model_type: glm_moe_dsa
  parameters: 15954560
  layers: 4
  latent_norm_eps: 1.0e-06
  recipe_sha256: "4c05f41d57a42b3d13eee04d7f71e27aea54460da32c17f09464dd09a8788e0a"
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
    recipe_sha256: "4c05f41d57a42b3d13eee04d7f71e27aea54460da32c17f09464dd09a8788e0a"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:03Z"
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
      reference: "422592110e61cb4f"
      precision: fp32
      sequences: 2
      positions: 384
      same_top_token: 384
      cosine: 1
      relative_error: 7.91142e-07
    recipe_sha256: "4c05f41d57a42b3d13eee04d7f71e27aea54460da32c17f09464dd09a8788e0a"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:17Z"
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
      text: wd� �O
      agreeing_tokens: 32
    recipe_sha256: "4c05f41d57a42b3d13eee04d7f71e27aea54460da32c17f09464dd09a8788e0a"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:17Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --temperature 1 --seed 0 --max-tokens 32
    - moxie generate recipe.yaml model.weights=model precision=fp32 loss.mtp=0 mtp.depth=null --input prompt.jsonl --temperature 1 --seed 0 --max-tokens 32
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
      first_lm_loss: 8.3849
      last_lm_loss: 3.93767
      first_mtp_loss: 8.40128
      last_mtp_loss: 4.46528
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      held_out_loss_before: 8.41232
      held_out_loss: 3.98806
    recipe_sha256: "7c18b945e85144d3c2b460a4b1e8e33f2d5476762272f62c98a4c18a376a9ac8"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:15Z"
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
      first_lm_loss: 8.3849
      last_lm_loss: 3.93767
      first_mtp_loss: 8.40128
      last_mtp_loss: 4.46528
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      stopped_after: 10
      largest_difference: 0
    recipe_sha256: "7c18b945e85144d3c2b460a4b1e8e33f2d5476762272f62c98a4c18a376a9ac8"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:30Z"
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
      first_lm_loss: 5.20437
      last_lm_loss: 3.17576
      first_mtp_loss: 5.44706
      last_mtp_loss: 3.95394
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      held_out_loss_before: 5.39885
      held_out_loss: 3.01075
    recipe_sha256: "90b056c970d4ef7e6f3a06117869ae0cf53b8317f1d83ece8624c5ca1172f271"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:36Z"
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
      first_lm_loss: 4.09666
      last_lm_loss: 3.73939
      first_mtp_loss: 4.4743
      last_mtp_loss: 3.89722
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      held_out_loss_before: 4.13469
      held_out_loss: 3.71943
    recipe_sha256: "408d287300a894c63a1f2b8f9d0c33b7c4dcb7dbe73cc1f0e1c4f781b8da9c49"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:39Z"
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
      first_lm_loss: 5.20437
      last_lm_loss: 5.29815
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 172634112
      held_out_loss_before: 5.39885
      held_out_loss: 5.08597
      tensors_in: 292
      tensors_out: 292
      tensors_unchanged: 292
    recipe_sha256: "854d089ba2067f52c5cb9f569d158a9ddf6b9bcc413b32fbd1b4c5491fec942c"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:39:44Z"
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
      step_time_s: 0.582465
      tokens_per_s: 3516.09
      tokens_per_s_per_device: 3516.09
      model_tflops_per_device: 0.251932
      spread: 0.066906
      tokens_per_step: 2048
      flops_per_token: 71651100
      flops_convention: 'Megatron-Bridge''s for DSA: attention absorbed, over the selected keys, and the indexer; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.39803
      last_lm_loss: 8.40468
      first_mtp_loss: 8.39447
      last_mtp_loss: 8.40478
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 459190016
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.60195
          tokens_per_s: 3402.27
          tokens_per_s_per_device: 3402.27
          model_tflops_per_device: 0.243777
        run-2:
          step_time_s: 0.56298
          tokens_per_s: 3637.78
          tokens_per_s_per_device: 3637.78
          model_tflops_per_device: 0.260651
    recipe_sha256: "01e456ea8048010d0be8b3bbb6a375d49cc2c438488e254d5d4bd351ba53cb83"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:40:08Z"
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
      step_time_s: 0.578806
      tokens_per_s: 3538.32
      tokens_per_s_per_device: 3538.32
      model_tflops_per_device: 0.253525
      spread: 0.081245
      tokens_per_step: 2048
      flops_per_token: 71651100
      flops_convention: 'Megatron-Bridge''s for DSA: attention absorbed, over the selected keys, and the indexer; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.39719
      last_lm_loss: 8.40714
      first_mtp_loss: 8.39272
      last_mtp_loss: 8.40392
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 449366784
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.555293
          tokens_per_s: 3688.14
          tokens_per_s_per_device: 3688.14
          model_tflops_per_device: 0.264259
        run-2:
          step_time_s: 0.602318
          tokens_per_s: 3400.2
          tokens_per_s_per_device: 3400.2
          model_tflops_per_device: 0.243628
    recipe_sha256: f839d55a6153ddd8dda8bf0176459736198b931eb02f5534c59de35ff93997a6
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:40:31Z"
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
