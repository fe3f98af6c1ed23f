# `moxie verify check` computes all of this again, but for title, summary and claims.convergence.
format: moxie-card
version: 1
title: glm-5.2-laptop
summary: The shipped recipe glm-5.2-laptop, on a CPU. The reference logits are those of transformers 5.17.0 in FP32, with ties in top-k going to the earliest key.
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
  parameters: 21525536
  layers: 6
  latent_norm_eps: 1.0e-06
  recipe_sha256: "08654ff2eb50625b623e38bc9e8c698c878ca5eb455c3f43482295dfaabca85d"
  differences:
  - mock data
  - model.vocab_size is 4096, not 154880
  - model.hidden_size is 384, not 6144
  - model.num_hidden_layers is 6, not 78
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
      tensors_in: 406
      tensors_out: 406
      tensors_unchanged: 406
    recipe_sha256: "08654ff2eb50625b623e38bc9e8c698c878ca5eb455c3f43482295dfaabca85d"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:37:09Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model train.steps=1 optimizer.lr=0 optimizer.router_bias_rate=0 checkpoint.every=1 out=round_trip-run
    - moxie export round_trip-run round_trip-export
    evidence: evidence/round_trip
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
      reference: fd6c806fb8bbfd76
      precision: fp32
      sequences: 2
      positions: 384
      same_top_token: 384
      cosine: 1
      relative_error: 7.98884e-07
    recipe_sha256: "08654ff2eb50625b623e38bc9e8c698c878ca5eb455c3f43482295dfaabca85d"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:37:26Z"
    commands:
    - moxie probe recipe.yaml precision=fp32 loss.mtp=0 mtp.depth=null --batch given-reference/transformers.safetensors --out forward_match-logits.safetensors
    evidence: evidence/forward_match
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
      text: "�ewb}G"
      agreeing_tokens: 32
    recipe_sha256: "08654ff2eb50625b623e38bc9e8c698c878ca5eb455c3f43482295dfaabca85d"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:37:26Z"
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
    - model.num_hidden_layers is 6, not 78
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
      first_lm_loss: 8.40622
      last_lm_loss: 3.9319
      first_mtp_loss: 8.44709
      last_mtp_loss: 4.47958
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      held_out_loss_before: 8.46523
      held_out_loss: 3.98025
    recipe_sha256: "38dce92375763bba8888d72156ed12756db3bef26ea2d500deda7b59ef6471a1"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:37:25Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=pretrain-before
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    evidence: evidence/pretrain
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
      first_lm_loss: 8.40622
      last_lm_loss: 3.9319
      first_mtp_loss: 8.44709
      last_mtp_loss: 4.47958
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      stopped_after: 10
      largest_difference: 0
    recipe_sha256: "38dce92375763bba8888d72156ed12756db3bef26ea2d500deda7b59ef6471a1"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:37:44Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 train.stop_after=10 out=resume-run
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=resume-run
    evidence: evidence/resume
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
      first_lm_loss: 5.16574
      last_lm_loss: 3.25366
      first_mtp_loss: 5.49114
      last_mtp_loss: 4.04114
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      held_out_loss_before: 5.36264
      held_out_loss: 3.06241
    recipe_sha256: "570f473652d4af9b09ca63226a1c44d3cd2a49a835618325d9d9fd31ecfd6ebf"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:37:52Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=sft-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=10 checkpoint.every=0 out=sft-run
    evidence: evidence/sft
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
      first_lm_loss: 4.05696
      last_lm_loss: 3.72968
      first_mtp_loss: 4.47787
      last_mtp_loss: 3.88641
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      held_out_loss_before: 4.10035
      held_out_loss: 3.71219
    recipe_sha256: "3f09ba0f7b269c2eae9c294cccc2b0c12f6b5a23ea3f3339022f64fffeab8380"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:37:58Z"
    commands:
    - moxie train recipe.yaml data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie export pretrain model
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 train.seq_len=2048 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=long_context-before
    - moxie train recipe.yaml model.weights=model data.mock=false data.path=text.txt data.cache=cache eval.sequences=2 train.steps=5 train.seq_len=2048 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 out=long_context-run
    evidence: evidence/long_context
    differences:
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
      first_lm_loss: 5.16574
      last_lm_loss: 5.23211
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 243004416
      held_out_loss_before: 5.36264
      held_out_loss: 5.02154
      tensors_in: 406
      tensors_out: 406
      tensors_unchanged: 406
    recipe_sha256: "2e8b6d49bcc68e832957c4624dc53126708740205f225ef57885dd08fe2e87c8"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:38:03Z"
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
    - model.num_hidden_layers is 6, not 78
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
      step_time_s: 0.687444
      tokens_per_s: 2979.15
      tokens_per_s_per_device: 2979.15
      model_tflops_per_device: 0.274089
      spread: 0.115335
      tokens_per_step: 2048
      flops_per_token: 92002500
      flops_convention: 'Megatron-Bridge''s for DSA: attention absorbed, over the selected keys, and the indexer; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.39012
      last_lm_loss: 8.39074
      first_mtp_loss: 8.38747
      last_mtp_loss: 8.38373
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.727087
          tokens_per_s: 2816.72
          tokens_per_s_per_device: 2816.72
          model_tflops_per_device: 0.259145
        run-2:
          step_time_s: 0.647801
          tokens_per_s: 3161.47
          tokens_per_s_per_device: 3161.47
          model_tflops_per_device: 0.290863
    recipe_sha256: "691a6fc202f4cd253b0058cc9709bd0ca612931779bf9391ef37d837f6328c17"
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:38:31Z"
    commands:
    - moxie train recipe.yaml precision=bf16 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_bf16-1
    - moxie train recipe.yaml precision=bf16 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_bf16-2
    evidence: evidence/performance_bf16
    differences:
    - mock data
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
      step_time_s: 0.666793
      tokens_per_s: 3071.42
      tokens_per_s_per_device: 3071.42
      model_tflops_per_device: 0.282578
      spread: 0.0791532
      tokens_per_step: 2048
      flops_per_token: 92002500
      flops_convention: 'Megatron-Bridge''s for DSA: attention absorbed, over the selected keys, and the indexer; nothing for recomputation, the router or a padded vocabulary'
      steps: 20
      first_lm_loss: 8.38762
      last_lm_loss: 8.39222
      first_mtp_loss: 8.38559
      last_mtp_loss: 8.3857
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 597494528
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.640404
          tokens_per_s: 3197.98
          tokens_per_s_per_device: 3197.98
          model_tflops_per_device: 0.294222
        run-2:
          step_time_s: 0.693183
          tokens_per_s: 2954.49
          tokens_per_s_per_device: 2954.49
          model_tflops_per_device: 0.27182
    recipe_sha256: fc2f9e368372480b358dfa54d89e06a358a9f1f5534d3c84a406694feccd2cb9
    commit: afc6297d9d4317c8cc9c8e052630dc0e94b06399
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-29T04:38:57Z"
    commands:
    - moxie train recipe.yaml precision=mxfp8 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-1
    - moxie train recipe.yaml precision=mxfp8 train.steps=21 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-2
    evidence: evidence/performance_mxfp8
    differences:
    - mock data
    - model.vocab_size is 4096, not 154880
    - model.hidden_size is 384, not 6144
    - model.num_hidden_layers is 6, not 78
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
