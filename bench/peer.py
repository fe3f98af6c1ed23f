"""Time training steps of transformers + PyTorch, and print a line of JSON after each."""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import transformers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a Hugging Face config.json")
    parser.add_argument("--sequences", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--precision", choices=["bf16", "autocast", "fp32"], required=True)
    parser.add_argument("--experts", required=True)
    parser.add_argument("--attention", required=True)
    parser.add_argument("--compile", choices=["no", "yes"], required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--micro-batches", type=int, default=1)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(args.config.read_text()))
    has_experts = hasattr(config, "moe_intermediate_size")
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.bfloat16 if args.precision == "bf16" else torch.float32,
            attn_implementation=args.attention,
            experts_implementation=args.experts if has_experts else None,
        ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), fused=True)
    forward = torch.compile(model) if args.compile == "yes" else model

    for _ in range(args.steps):
        batch = torch.randint(config.vocab_size, (args.sequences, args.tokens), device=args.device)
        start = time.perf_counter()
        for ids in batch.chunk(args.micro_batches):
            with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "autocast"):
                loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
            (loss / args.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        finite = bool(loss.isfinite())  # reading the loss synchronizes with the GPU
        seconds = time.perf_counter() - start
        if not finite:
            sys.exit("the loss is not finite")
        print(json.dumps({"step_time_s": seconds}), flush=True)


if __name__ == "__main__":
    main()
