#!/usr/bin/env bash
# Checks Moxie on the released weights of SmolLM2-135M-Instruct, which it downloads (270 MB). The
# expected loss and reply are those of transformers 5.27.1 in FP32. Any arguments are further
# settings, such as device=cuda.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
moxie=${MOXIE_PROGRAM:-$root/build/moxie}
model=HuggingFaceTB/SmolLM2-135M-Instruct
expected_loss=2.8131765 expected_reply='The capital of France is Paris.'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
head -n 8 "$root/examples/captain.jsonl" >chats.jsonl
settings=(data.path=chats.jsonl data.cache=cache "$@")

loss_of() { "$moxie" eval "$1" precision=fp32 --json "${settings[@]}" | sed 's/.*"loss": \([^,]*\),.*/\1/'; }
check() { awk "BEGIN { exit !($1) }" || { echo "Failed: $2 ($1)" >&2 && exit 1; }; }

loss=$(loss_of $model)
check "($loss / $expected_loss - 1) ^ 2 < 1e-10" "the loss is transformers' loss, to 1e-5"

reply=$("$moxie" generate $model precision=fp32 --chat --prompt 'What is the capital of France?' "$@")
[ "$reply" = "$expected_reply" ] || { echo "Failed: the reply is '$reply'" >&2 && exit 1; }

"$moxie" train model.weights=$model lora.rank=8 train.global_batch=1 train.steps=4 data.validation=0 out=run "${settings[@]}"
"$moxie" export run tuned
check "$(loss_of tuned) < $loss - 0.1" "four steps of LoRA lower the exported model's loss"
echo "SmolLM2 gives transformers' loss and reply, and learns."
