# Full fine-tuning of SmolLM2-135M-Instruct on a laptop. Add data.path=CHATS.jsonl.
# A step has only 512 tokens, so that `moxie verify` checks the released weights in minutes.
model: {config: smollm2-135m, weights: HuggingFaceTB/SmolLM2-135M-Instruct}
train: {seq_len: 256, global_batch: 2}
optimizer: {lr: 5e-5}
