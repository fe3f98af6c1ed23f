# Only title, summary and claims.convergence may be edited. The rest is computed.
format: moxie-card
version: 2
title: smollm2-135m-sft
summary: The shipped recipe smollm2-135m-sft, on a CPU. The reference logits are those of transformers 5.27.1 in FP32, with ties in top-k going to the earliest key.
claims:
  convergence: false
  train_equivalent: true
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
  model_type: llama
  parameters: 134515008
  layers: 30
  recipe_sha256: b615901050cf1d98f4745c5997ef3db078ffe7561def24ee8c68f1d6c33f4395
  differences: []
setup:
  steps: 20
  repeats: 2
  long_context: 1024
  inputs:
    weights:
      names:
      - HuggingFaceTB/SmolLM2-135M-Instruct
items:
  round_trip:
    status: verified
    criteria:
      the exported tensors equal the imported tensors in name, dtype, shape and every bit: true
    figures:
      tensors_in: 272
      tensors_out: 272
      tensors_unchanged: 272
    recipe_sha256: b615901050cf1d98f4745c5997ef3db078ffe7561def24ee8c68f1d6c33f4395
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:14:50Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.mock=true train.steps=1 optimizer.lr=0 optimizer.router_bias_rate=0 checkpoint.every=1 out=round_trip-run
    - moxie export round_trip-run round_trip-export
    evidence: evidence/round_trip
    differences: []
  forward_match:
    status: verified
    criteria:
      every sequence predicts the same next token as the reference: true
      the cosine similarity of the logits is at least 0.99: true
      the relative error of the logits is at most 0.001: true
    figures:
      reference: "1a9595323c2c001b"
      precision: fp32
      sequences: 2
      positions: 384
      same_top_token: 384
      cosine: 1
      relative_error: 6.38768e-07
    recipe_sha256: b615901050cf1d98f4745c5997ef3db078ffe7561def24ee8c68f1d6c33f4395
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:14:58Z"
    commands:
    - moxie probe recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct precision=fp32 --batch given-reference/transformers.safetensors --out forward_match-logits.safetensors
    evidence: evidence/forward_match
    differences: []
  inference:
    status: verified
    criteria:
      two processes decode the same tokens: true
      a full forward pass without the KV cache samples the same tokens: true
    figures:
      prompt_tokens: 7
      new_tokens: 32
      text: aming on the clay road. Sandhour has no method for distinguishing quickly between swiftly and swiftly, so he never employs that peculiarity in his own speech
      agreeing_tokens: 32
    recipe_sha256: b615901050cf1d98f4745c5997ef3db078ffe7561def24ee8c68f1d6c33f4395
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:15:02Z"
    commands:
    - moxie generate recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct precision=fp32 --input prompt.jsonl --no-model-defaults --temperature 1 --seed 0 --max-tokens 32
    - moxie generate recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct precision=fp32 --input prompt.jsonl --no-model-defaults --temperature 1 --seed 0 --max-tokens 32
    - moxie probe recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct precision=fp32 --batch inference-batch.safetensors --out inference-logits.safetensors
    evidence: evidence/inference
    differences:
    - decoding runs in FP32
  pretrain:
    status: verified
    criteria:
      all 20 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      steps: 20
      first_lm_loss: 2.14189
      last_lm_loss: 0.990805
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 2824966400
      held_out_loss_before: 2.1688
      held_out_loss: 1.02783
    recipe_sha256: d9fdc0a8657a39f58e5f936eef50b346de62d4e0a5fa8c36ffb6bbe0092655a2
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:15:52Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=pretrain-before
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    evidence: evidence/pretrain
    differences:
    - train.steps is 20, not 1000
    - the training data is generated text
  resume:
    status: verified
    criteria:
      all 20 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      a new process resumed after step 10, and repeated no step: true
      the resumed run and an uninterrupted run have the same losses and gradient norms, bit for bit: true
    figures:
      steps: 20
      first_lm_loss: 2.14189
      last_lm_loss: 0.990805
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 2824966400
      stopped_after: 10
      largest_difference: 0
    recipe_sha256: d9fdc0a8657a39f58e5f936eef50b346de62d4e0a5fa8c36ffb6bbe0092655a2
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:16:36Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=pretrain
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 train.stop_after=10 out=resume-run
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache eval.sequences=2 train.steps=20 checkpoint.every=20 out=resume-run
    evidence: evidence/resume
    differences:
    - train.steps is 20, not 1000
    - the training data is generated text
  sft:
    status: verified
    criteria:
      all 10 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      steps: 10
      first_lm_loss: 4.50014
      last_lm_loss: 0.757446
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 2824966400
      held_out_loss_before: 5.09783
      held_out_loss: 0.650548
    recipe_sha256: "574089e080e1f36722d03c1b39457e34822a19580080cdc26a2e98437279136a"
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:17:00Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=sft-before
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=10 checkpoint.every=0 out=sft-run
    evidence: evidence/sft
    differences:
    - train.steps is 10, not 1000
    - the training data is generated chats
  long_context:
    status: verified
    criteria:
      the sequences have 1024 tokens: true
      all 5 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      the held-out loss fell by at least 0.1%: true
    figures:
      seq_len: 1024
      steps: 5
      first_lm_loss: 1.37615
      last_lm_loss: 1.19531
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 3075748096
      held_out_loss_before: 1.4819
      held_out_loss: 1.18817
    recipe_sha256: ba130fe03796ce9360ebdf0060286ec66b0ef746482f52e039f9c220d07b2db3
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:17:30Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache eval.sequences=2 train.steps=1 train.seq_len=1024 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 optimizer.lr=0 optimizer.router_bias_rate=0 out=long_context-before
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache eval.sequences=2 train.steps=5 train.seq_len=1024 train.global_batch=1 train.micro_batch=1 checkpoint.every=0 out=long_context-run
    evidence: evidence/long_context
    differences:
    - train.steps is 5, not 1000
    - train.seq_len is 1024, not 256
    - train.global_batch is 1, not 2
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
      first_lm_loss: 4.50014
      last_lm_loss: 3.61059
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 717423104
      held_out_loss_before: 5.09783
      held_out_loss: 4.6501
      tensors_in: 272
      tensors_out: 272
      tensors_unchanged: 272
    recipe_sha256: "2efcd3140f9cd08ff54b927efa424f5036f8658860cadff91c97ebd13546be3b"
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:17:48Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=1 optimizer.lr=0 optimizer.router_bias_rate=0 checkpoint.every=0 out=lora-before
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=chats.jsonl data.cache=cache eval.sequences=2 train.steps=10 lora.rank=8 checkpoint.every=10 out=lora-run
    - moxie export lora-run lora-export --adapters none
    evidence: evidence/lora
    differences:
    - train.steps is 10, not 1000
    - the training data is generated chats
  performance_bf16:
    status: verified
    criteria:
      the runs use the card's recipe, untuned, in bf16: true
      all 20 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      all the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: bf16
      step_time_s: 1.64634
      tokens_per_s: 310.994
      tokens_per_s_per_device: 310.994
      model_tflops_per_device: 0.259189
      spread: 0.00610851
      tokens_per_step: 512
      flops_per_token: 833421000
      flops_convention: 'Megatron-Bridge''s count for dense attention: causal grouped-query attention. Recomputation, the router and vocabulary padding are not counted.'
      steps: 20
      first_lm_loss: 2.14189
      last_lm_loss: 1.18668
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 2824966400
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 1.64131
          tokens_per_s: 311.946
          tokens_per_s_per_device: 311.946
          model_tflops_per_device: 0.259983
        run-2:
          step_time_s: 1.65136
          tokens_per_s: 310.047
          tokens_per_s_per_device: 310.047
          model_tflops_per_device: 0.2584
    recipe_sha256: "54517578633961018aa583bfa7d757914df0e8860213a7fb27ceea4bf670f2ba"
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:18:59Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache precision=bf16 checkpoint.every=0 train.stop_after=20 out=performance_bf16-1
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache precision=bf16 checkpoint.every=0 train.stop_after=20 out=performance_bf16-2
    evidence: evidence/performance_bf16
    differences:
    - only the first 20 steps were run
    - the training data is generated text
  performance_mxfp8:
    status: verified
    criteria:
      the runs use the card's recipe, untuned, in mxfp8: true
      all 20 steps ran: true
      the LM loss and the gradient norm are finite at every step: true
      no step was skipped: true
      no run is a copy of another: true
      all the runs have the same losses and gradient norms, bit for bit: true
    figures:
      precision: mxfp8
      step_time_s: 1.8065
      tokens_per_s: 283.422
      tokens_per_s_per_device: 283.422
      model_tflops_per_device: 0.23621
      spread: 0.027614
      tokens_per_step: 512
      flops_per_token: 833421000
      flops_convention: 'Megatron-Bridge''s count for dense attention: causal grouped-query attention. Recomputation, the router and vocabulary padding are not counted.'
      steps: 20
      first_lm_loss: 2.15394
      last_lm_loss: 1.19221
      skipped_steps: 0
      nan_steps: 0
      peak_bytes: 2807863040
      largest_difference: 0
      runs:
        run-1:
          step_time_s: 1.78155
          tokens_per_s: 287.39
          tokens_per_s_per_device: 287.39
          model_tflops_per_device: 0.239517
        run-2:
          step_time_s: 1.83144
          tokens_per_s: 279.562
          tokens_per_s_per_device: 279.562
          model_tflops_per_device: 0.232993
    recipe_sha256: "4c9ada0d2ef112d65c60f37d13b6ceae016ad9e48fb98a2aeb612e2f7fef7c14"
    commit: "0b78fe8c77493dd6deee7c10ea9ed0e7a0c97494"
    hardware:
      processor: Intel(R) Xeon(R) Processor @ 2.60GHz
      kernels: avx512
      devices: 1
      hosts: 1
      threads_per_device: 2
    date: "2026-12-31T21:20:13Z"
    commands:
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache precision=mxfp8 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-1
    - moxie train recipe.yaml model.weights=HuggingFaceTB/SmolLM2-135M-Instruct data.path=text.txt data.cache=cache precision=mxfp8 checkpoint.every=0 train.stop_after=20 out=performance_mxfp8-2
    evidence: evidence/performance_mxfp8
    differences:
    - only the first 20 steps were run
    - the training data is generated text
tuning: {}
