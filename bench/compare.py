"""Time a training step of Moxie and of transformers + PyTorch, in turn, on the same shapes.

Run it with a Python that has torch and transformers, on a machine that is otherwise idle.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

BENCH = Path(__file__).resolve().parent
MOXIE = BENCH.parent / "build" / "moxie"
CONFIG = BENCH / "workloads" / "mini.json"
SEQUENCES, TOKENS = 2, 1024
WARMUP_STEPS = 3

# Which is fastest depends on whether the processor has BF16 instructions.
PEER_SETUPS = [("bf16", "grouped_mm"), ("autocast", "grouped_mm"), ("fp32", "grouped_mm")]

# glibc keeps freed memory, which spares the peer page faults in every step.
PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def run(command: list[str], environment: dict[str, str]) -> str:
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


def time_peer(setup: tuple[str, str], steps: int) -> list[float]:
    command = [sys.executable, str(BENCH / "peer.py"), str(CONFIG), f"--steps={steps}"]
    command += [f"--sequences={SEQUENCES}", f"--tokens={TOKENS}"]
    command += [f"--precision={setup[0]}", f"--experts={setup[1]}"]
    seconds: list[float] = json.loads(run(command, PEER_ENVIRONMENT))
    return seconds


def time_moxie(steps: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model.config": CONFIG,
            "data.mock": "true",
            "train.steps": steps,
            "train.seq_len": TOKENS,
            "train.global_batch": SEQUENCES,
            "loss.indexer": 0,
            "checkpoint.every": 0,
            "out": folder,
        }
        run([str(MOXIE), "train", *(f"{key}={value}" for key, value in settings.items())], {})
        lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step_time_s"] for line in lines]


def fastest_setup() -> tuple[str, str]:
    trials = {}
    for setup in PEER_SETUPS:
        trials[setup] = min(time_peer(setup, WARMUP_STEPS))
        print(f"trying the peer with {' + '.join(setup)}: {trials[setup]:.2f} s", flush=True)
    return min(PEER_SETUPS, key=trials.__getitem__)


def describe(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="turns that each side gets")
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a turn")
    parser.add_argument("--peer", choices=[s[0] for s in PEER_SETUPS], help="skip the trials")
    args = parser.parse_args()

    best = next((s for s in PEER_SETUPS if s[0] == args.peer), None) or fastest_setup()

    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(args.rounds):
        ours += time_moxie(WARMUP_STEPS + args.steps)[WARMUP_STEPS:]
        theirs += time_peer(best, WARMUP_STEPS + args.steps)[WARMUP_STEPS:]
    print(f"peer ({' + '.join(best)}): {describe(theirs)}")
    print(f"Moxie (bf16): {describe(ours)}")
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"Moxie is {ratio:.2f} times as fast ({min(theirs) / min(ours):.2f} by the best steps)")


if __name__ == "__main__":
    main()
