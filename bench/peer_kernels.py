"""Time PyTorch's equivalents of Moxie's ops, at a model's widths, and print their rates.

A rate is in FLOPs or bytes per second, counted as Moxie counts them for that op.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

Kernel = tuple[Callable[[], object], float]  # a function to time, and its FLOPs or bytes


class Kernels:
    def __init__(self, config: dict[str, int], tokens: int, device: str) -> None:
        self.config, self.tokens, self.device = config, tokens, device
        self.width = config["hidden_size"]

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def matmul(self) -> Kernel:
        x = self.random(self.tokens, self.width)
        weights = self.random(2 * self.config["intermediate_size"], self.width)
        return lambda: functional.linear(x, weights), 2 * self.tokens * weights.numel()

    def experts(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        count = self.config["n_routed_experts"]
        rows = self.tokens * self.config["num_experts_per_tok"]
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=self.device) * (rows // count)
        weights = self.random(count, 2 * self.config["moe_intermediate_size"], self.width)
        return self.random(rows, self.width), weights, ends

    def grouped_matmul(self) -> Kernel:
        x, weights, ends = self.experts()
        work = 2 * len(x) * weights[0].numel()
        return lambda: torch._grouped_mm(x, weights.transpose(1, 2), ends), work

    def grouped_weight_grad(self) -> Kernel:
        x, weights, ends = self.experts()
        dy = self.random(len(x), weights.shape[1])
        return lambda: torch._grouped_mm(dy.t(), x, ends), 2 * len(x) * weights[0].numel()

    def attention(self) -> tuple[list[torch.Tensor], float]:
        heads, value = self.config["num_attention_heads"], self.config["v_head_dim"]
        key = self.config["qk_nope_head_dim"] + self.config["qk_rope_head_dim"]
        inputs = [self.random(1, heads, self.tokens, width) for width in (key, key, value)]
        return inputs, heads * self.tokens * (self.tokens + 1) * (key + value)

    def flash_attention(self) -> Kernel:
        inputs, work = self.attention()
        return lambda: functional.scaled_dot_product_attention(*inputs, is_causal=True), work

    def flash_backward(self) -> Kernel:
        inputs, work = self.attention()
        inputs = [x.requires_grad_() for x in inputs]
        out = functional.scaled_dot_product_attention(*inputs, is_causal=True)
        return lambda: torch.autograd.grad(out, inputs, out, retain_graph=True), 2 * work

    def norm(self) -> Kernel:
        x, gain = self.random(self.tokens, self.width), self.random(self.width)
        return lambda: functional.rms_norm(x, (self.width,), gain), 2 * x.nbytes

    def swiglu(self) -> Kernel:
        gate, up = self.random(self.tokens, 2 * self.config["intermediate_size"]).chunk(2, 1)
        return lambda: functional.silu(gate) * up, 3 * gate.nbytes

    def cross_entropy(self) -> Kernel:
        logits = self.random(self.tokens // 2, self.config["vocab_size"], dtype=torch.float32)
        targets = torch.zeros(len(logits), dtype=torch.int64, device=self.device)
        logits.requires_grad_()

        def run() -> object:
            (gradient,) = torch.autograd.grad(functional.cross_entropy(logits, targets), logits)
            return gradient.bfloat16()

        return run, 6 * logits.numel()

    def adamw(self) -> Kernel:
        weights = self.random(self.config["vocab_size"], self.width).requires_grad_()
        weights.grad = torch.randn_like(weights)
        return torch.optim.AdamW([weights], fused=True).step, 7 * weights.nbytes


OPS = (
    "matmul",
    "grouped_matmul",
    "grouped_weight_grad",
    "flash_attention",
    "flash_backward",
    "norm",
    "swiglu",
    "cross_entropy",
    "adamw",
)


def seconds_each(call: Callable[[], object], device: str, calls: int) -> float:
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    finish()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    finish()
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a Hugging Face config.json")
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    args = parser.parse_args()
    kernels = Kernels(json.loads(args.config.read_text()), args.tokens, args.device)
    rates = {}
    for op in OPS:
        try:
            call, work = getattr(kernels, op)()
            seconds_each(call, args.device, 2)
            rates[op] = work / seconds_each(call, args.device, 10)
        except RuntimeError as error:  # some PyTorch builds lack some kernels
            print(f"PyTorch cannot run {op}: {error}", file=sys.stderr)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
