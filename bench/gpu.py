"""Time full-width proxy models on one GPU against PyTorch, and each op against its roofline."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import BENCH, MOXIE, Run, Workload, print_heading, print_row, run_moxie
from peer_setup import PeerError, Setup, run_peer

GLM, V3, LONG = (
    Workload("gpu_glm", 4, 4096),
    Workload("gpu_v3", 4, 4096),
    Workload("gpu_glm", 1, 16384),
)

# Tiny dimensions for --rehearse, which checks only that every part of the benchmark runs.
SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "indexer_types": ["full", "full"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}


@dataclass(frozen=True)
class Bench:
    python: str | None  # an interpreter that has PyTorch and transformers
    small_configs: Path | None  # the folder for the tiny configs, only with --rehearse
    failures: list[str] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return 1 if self.small_configs else 4

    @property
    def peer_device(self) -> str:
        return "cpu" if self.small_configs else "cuda"

    def sized(self, workload: Workload) -> Workload:
        if not self.small_configs:
            return workload
        config = json.loads(workload.config.read_text())
        small = replace(workload, sequences=1, tokens=8, folder=self.small_configs)
        small.config.write_text(json.dumps({k: SMALL.get(k, v) for k, v in config.items()}))
        return small

    def run(self, workload: Workload, changes: dict[str, object], steps: int = 0) -> Run | None:
        settings = {"device": "cuda", "train.micro_batch": 1, **changes}
        try:
            return run_moxie(workload, steps or self.steps, settings)
        except SystemExit as failure:  # record the failure, and continue with the other runs
            self.failures.append(str(failure))
            print(failure, file=sys.stderr)
            return None

    def peer_seconds(self, workload: Workload) -> float | None:
        """Return PyTorch's step time in BF16, with the faster of two expert implementations."""
        times = []
        for experts in ("grouped_mm", "eager") if self.python else ():
            choices = {"precision": "bf16", "experts": experts, "attention": "sdpa"}
            choices |= {"malloc": "default", "compile": "no", "device": self.peer_device}
            choices["micro-batches"] = str(workload.sequences)
            try:
                run = run_peer(Setup(str(self.python), 4, choices), workload, self.steps, 70)
                times.append(statistics.median(run.seconds))
            except PeerError as error:
                print(f"the peer failed with {experts} experts: {error}", file=sys.stderr)
        return min(times, default=None)

    def peer_rates(self, workload: Workload) -> dict[str, float]:
        if not self.python:
            return {}
        command = [self.python, str(BENCH / "peer_kernels.py"), str(workload.config)]
        command += [f"--tokens={workload.tokens}", f"--device={self.peer_device}"]
        found = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        rates: dict[str, float] = {} if found.returncode else json.loads(found.stdout)
        return rates


def makers_peak() -> float | None:
    """Return the vendor's BF16 peak in TFLOP/s, from this GPU's hardware profile."""
    command = [MOXIE, "plan", "device=cuda", "--json"]
    plan = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if plan.returncode:
        return None
    name = json.loads(plan.stdout)["hardware"]
    for line in subprocess.check_output([MOXIE, "hardware", name], text=True).splitlines():
        if line.startswith("bf16_tflops:"):
            return float(line.split()[1])
    return None


def print_kernels(title: str, run: Run | None, peer_rates: dict[str, float]) -> None:
    if not run:
        return
    ops: dict[str, list[dict[str, float]]] = defaultdict(list)
    for event in run.trace["traceEvents"]:
        if event.get("cat") == "op":
            ops[event["name"]].append({"us": event["dur"], **event["args"]})
    print(f"\n{title}. Each op is waited for, which adds some microseconds to a call.")
    print_heading("Op", "Calls", "ms", "Rate", "Of its roofline", "PyTorch's rate")
    for name, calls in sorted(ops.items(), key=lambda op: -sum(call["us"] for call in op[1])):
        us, flops, moved, least = (
            sum(call[key] for call in calls) for key in ("us", "flops", "bytes", "roofline_us")
        )
        unit, scale = ("TFLOP/s", 1e12) if flops else ("GB/s", 1e9)
        rate = f"{(flops or moved) / us * 1e6 / scale:.0f} {unit}"
        theirs = f"{peer_rates[name] / scale:.0f}" if name in peer_rates else ""
        print_row([name, str(len(calls)), f"{us / 1e3:.2f}", rate, f"{least / us:.0%}", theirs])


def print_steps(bench: Bench) -> None:
    peak = makers_peak()
    print("\nWhole steps. The targets are twice the peer's speed, and 40% of the peak.")
    print_heading(
        "Proxy",
        "Settings",
        "Step, s",
        "Tokens/s",
        "Model TFLOP/s",
        "Of the maker's peak",
        "Against the peer",
    )
    variants: list[tuple[Workload, dict[str, object]]] = [
        (GLM, {}),
        (V3, {}),
        (GLM, {"precision": "mxfp8"}),
        (LONG, {"train.recompute": "full"}),
        (LONG, {"train.recompute": "full", "train.repeatable": "false"}),
    ]
    for original, changes in variants:
        workload = bench.sized(original)
        if not (run := bench.run(workload, changes)):
            continue
        seconds, tokens, tflops = (
            statistics.median(step[key] for step in run.steps)
            for key in ("step_time_s", "tokens_per_s", "model_tflops_per_device")
        )
        theirs = None if changes else bench.peer_seconds(workload)
        print_row(
            [
                f"{workload.name}, {workload.sequences} x {workload.tokens}",
                " ".join(f"{key}={value}" for key, value in changes.items()),
                f"{seconds:.3f}",
                f"{tokens:.0f}",
                f"{tflops:.0f}",
                f"{tflops / peak:.0%}" if peak else "",
                f"{theirs / seconds:.2f}x ({theirs:.3f} s)" if theirs else "",
            ]
        )


def print_profiles(bench: Bench) -> None:
    profile: dict[str, object] = {"train.profile": "true"}
    for workload in map(bench.sized, (GLM, V3)):
        print_kernels(workload.name, bench.run(workload, profile, 1), bench.peer_rates(workload))
    learning = profile | {"train.recompute": "full", "loss.indexer": 0.001}
    run = bench.run(bench.sized(LONG), learning, 1)
    print_kernels(f"{LONG.name} at length, with its indexer learning", run, {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the peer's")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny models, with the peer on the CPU"
    )
    args = parser.parse_args()
    command = [args.python, "-c", "import torch, transformers"]
    has_peer = subprocess.run(command, capture_output=True, check=False).returncode == 0
    if not has_peer:
        print(f"{args.python} lacks PyTorch or transformers, so the peer is left out.")
    if args.rehearse:
        print("This is a rehearsal. Its figures say nothing of any GPU.")
    if not os.access(MOXIE, os.X_OK):
        sys.exit(f"there is no {MOXIE}; MOXIE_PROGRAM names the CUDA build")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.python if has_peer else None, Path(folder) if args.rehearse else None)
        print_profiles(bench)
        print_steps(bench)
    sys.exit(bool(bench.failures))


if __name__ == "__main__":
    main()
