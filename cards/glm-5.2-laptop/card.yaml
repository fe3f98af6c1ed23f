# Only title, summary and claims.convergence may be edited. The rest is computed.
format: moxie-card
version: 2
title: glm-5.2-laptop
summary: The shipped recipe glm-5.2-laptop, on a CPU. The reference logits are those of transformers 5.27.1 in FP32, with ties in top-k going to the earliest key.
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
  latent_norm_eps: 1.0e-05
  recipe_sha256: faac2f3330ba9ec363683d59899b53c174543ccb1fd1648ee182371ef7401916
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
      the exported tensors equal the imported tensors in name, dtype, shape and every bit: true
    figures:
      tensors_in: 406
      tensors_out: 406
      tensors_unchanged: 406
    recipe_sha256: faac2f3330ba9ec363683d59899b53c174543ccb1fd1648ee182371ef7401916
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:27:11Z"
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
    - the weights come from 20 steps of pre-training
  forward_match:
    status: verified
    criteria:
      every sequence predicts the same next token as the reference: true
      the cosine similarity of the logits is at least 0.99: true
      the relative error of the logits is at most 0.001: true
    figures:
      reference: e99614371195e4b7
      precision: fp32
      sequences: 2
      positions: 384
      same_top_token: 384
      cosine: 1
      relative_error: 8.43111e-07
    recipe_sha256: faac2f3330ba9ec363683d59899b53c174543ccb1fd1648ee182371ef7401916
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:27:28Z"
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
    - the weights are randomly initialized from train.seed
  inference:
    status: verified
    criteria:
      two processes decode the same tokens: true
      a full forward pass without the KV cache samples the same tokens: true
    figures:
      prompt_tokens: 160
      new_tokens: 32
      text: "�e�e�o"
      agreeing_tokens: 32
    recipe_sha256: faac2f3330ba9ec363683d59899b53c174543ccb1fd1648ee182371ef7401916
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:27:29Z"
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
    - the weights come from 20 steps of pre-training
    - decoding runs in FP32
  pretrain:
    status: verified
    criteria:
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      steps: 20
      first_lm_loss: 8.38993
      last_lm_loss: 4.00184
      first_mtp_loss: 8.44936
      last_mtp_loss: 4.49361
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      held_out_loss_before: 8.46173
      held_out_loss: 4.02173
    recipe_sha256: e3f3ecacb7fd7f442730ef52d7ae78da2e887697fb9dd48a3ad7bbaa4c88a7c1
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:27:26Z"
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
    - the training data is generated text
  resume:
    status: verified
    criteria:
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      a new process resumed after step 10, and repeated no step: true
      the resumed run and an uninterrupted run have the same losses and gradient norms, bit for bit: true
    figures:
      steps: 20
      first_lm_loss: 8.38993
      last_lm_loss: 4.00184
      first_mtp_loss: 8.44936
      last_mtp_loss: 4.49361
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      stopped_after: 10
      largest_difference: 0
    recipe_sha256: e3f3ecacb7fd7f442730ef52d7ae78da2e887697fb9dd48a3ad7bbaa4c88a7c1
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:27:45Z"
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
    - the training data is generated text
  sft:
    status: verified
    criteria:
      all 10 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      steps: 10
      first_lm_loss: 5.18477
      last_lm_loss: 3.4025
      first_mtp_loss: 5.48745
      last_mtp_loss: 4.09154
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      held_out_loss_before: 5.93299
      held_out_loss: 3.42355
    recipe_sha256: "01df7d1fbceca4100e69789c2f67813ee040a6ab15779c742951452f4e620100"
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:27:52Z"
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
    - the weights come from 20 steps of pre-training
    - train.steps is 10, not 20
    - the training data is generated chats
  long_context:
    status: verified
    criteria:
      the sequences have 2048 tokens: true
      all 5 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      seq_len: 2048
      steps: 5
      first_lm_loss: 4.12843
      last_lm_loss: 3.77878
      first_mtp_loss: 4.49824
      last_mtp_loss: 3.90558
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      held_out_loss_before: 4.09522
      held_out_loss: 3.75423
    recipe_sha256: "9d0155e0b1f571551ddb943e4554686d4de505c6db999ee7c38eb1ad88171f66"
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:27:57Z"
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
    - the weights come from 20 steps of pre-training
    - train.steps is 5, not 20
    - train.seq_len is 2048, not 512
    - train.global_batch is 1, not 4
    - the training data is generated text
  lora:
    status: verified
    criteria:
      all 10 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
      with newly initialized adapters, the loss at step 1 is within 1% of the base model's: true
      the tensors exported without the adapters equal the imported tensors in name, dtype, shape and every bit: true
    figures:
      rank: 8
      steps: 10
      first_lm_loss: 5.18477
      last_lm_loss: 5.30811
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 243004416
      held_out_loss_before: 5.93299
      held_out_loss: 5.47944
      tensors_in: 406
      tensors_out: 406
      tensors_unchanged: 406
    recipe_sha256: b114f4a4b9dfb8526983ceb0f2253a67947c043217f8395c7960863161ef3aa7
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:28:02Z"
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
    - the weights come from 20 steps of pre-training
    - train.steps is 10, not 20
    - loss.mtp is 0, not 0.1
    - loss.indexer is 0, not 0.001
    - the training data is generated chats
  performance_bf16:
    status: verified
    criteria:
      the runs use the card's recipe, untuned, in bf16: true
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      all the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: bf16
      step_time_s: 0.609018
      tokens_per_s: 3362.79
      tokens_per_s_per_device: 3362.79
      model_tflops_per_device: 0.309385
      spread: 0.00655034
      tokens_per_step: 2048
      flops_per_token: 92002500
      flops_convention: 'Megatron-Bridge''s count for DSA: absorbed MLA over the selected keys, plus the indexer. Recomputation, the router and vocabulary padding are not counted.'
      steps: 20
      first_lm_loss: 8.39032
      last_lm_loss: 8.3913
      first_mtp_loss: 8.38712
      last_mtp_loss: 8.38421
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 610362624
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.611013
          tokens_per_s: 3351.81
          tokens_per_s_per_device: 3351.81
          model_tflops_per_device: 0.308375
        run-2:
          step_time_s: 0.607024
          tokens_per_s: 3373.84
          tokens_per_s_per_device: 3373.84
          model_tflops_per_device: 0.310402
    recipe_sha256: c85d40bc28f8787dcef648e96f9dc078a3d7a11fa310886899273a18fc97332d
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:28:28Z"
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
    - only the first 20 steps were run
  performance_mxfp8:
    status: verified
    criteria:
      the runs use the card's recipe, untuned, in mxfp8: true
      all 20 steps ran: true
      the LM and MTP losses and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      all the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: mxfp8
      step_time_s: 0.629394
      tokens_per_s: 3253.92
      tokens_per_s_per_device: 3253.92
      model_tflops_per_device: 0.299369
      spread: 0.0244142
      tokens_per_step: 2048
      flops_per_token: 92002500
      flops_convention: 'Megatron-Bridge''s count for DSA: absorbed MLA over the selected keys, plus the indexer. Recomputation, the router and vocabulary padding are not counted.'
      steps: 20
      first_lm_loss: 8.387
      last_lm_loss: 8.39148
      first_mtp_loss: 8.38666
      last_mtp_loss: 8.38548
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 597494528
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 0.621711
          tokens_per_s: 3294.14
          tokens_per_s_per_device: 3294.14
          model_tflops_per_device: 0.303069
        run-2:
          step_time_s: 0.637077
          tokens_per_s: 3214.68
          tokens_per_s_per_device: 3214.68
          model_tflops_per_device: 0.295759
    recipe_sha256: "459dbce4094c12ba16a252a73a63cad72c7217f77e1048e655d1bfe0b6c3e199"
    commit: aafc39b6d7a65e306138c4f3c9b407a8840e8700
    hardware:
      processor: AMD EPYC
      kernels: avx512bf16
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T13:28:53Z"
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
    - only the first 20 steps were run
tuning: {}
