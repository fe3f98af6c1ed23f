"""Measure the speed of `tiny` with the default thread count, on idle cores and on shared cores."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import MOXIE, print_heading, print_row

ROUNDS, STEPS = 5, 60
BUSY = (sys.executable, "-c", "while True: pass")


def speeds(program: str, runs: int, *settings: str) -> list[float]:
    """Start `runs` runs at once, and return the tokens/s of each, excluding its first step."""
    words = [program, "train", "tiny", "data.mock=true", "checkpoint.every=0", *settings]
    with tempfile.TemporaryDirectory() as folder:
        outs = [Path(folder) / str(run) for run in range(runs)]
        processes = [
            subprocess.Popen([*words, f"train.steps={STEPS}", f"out={out}"], stderr=subprocess.PIPE)
            for out in outs
        ]
        for process in processes:
            log = process.communicate()[1]
            if process.returncode:
                sys.exit(log.decode())
        lines = [(out / "metrics.jsonl").read_text().splitlines()[1:] for out in outs]
    return [statistics.harmonic_mean([json.loads(s)["tokens_per_s"] for s in run]) for run in lines]


def beside_a_busy_process() -> float:
    with subprocess.Popen(BUSY) as busy:
        try:
            return speeds(MOXIE, 1)[0]
        finally:
            busy.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also", metavar="PROGRAM", help="another build, to time on idle cores")
    other = parser.parse_args().also
    cases = {
        "one thread, alone": lambda: speeds(MOXIE, 1, "train.threads=1")[0],
        "alone": lambda: speeds(MOXIE, 1)[0],
        **({"alone, the other build": lambda: speeds(other, 1)[0]} if other else {}),
        "the slower of two at once": lambda: min(speeds(MOXIE, 2)),
        "beside a busy process": beside_a_busy_process,
    }
    rounds = [{name: case() for name, case in cases.items()} for _ in range(ROUNDS)]
    one = statistics.median(found["one thread, alone"] for found in rounds)
    print_heading("Run", "Tokens a second, median", "Range", "Over one thread's")
    for name in cases:
        found = sorted(some[name] for some in rounds)
        middle = statistics.median(found)
        spread = f"{found[0]:,.0f} to {found[-1]:,.0f}"
        print_row([name, f"{middle:,.0f}", spread, f"{middle / one:.2f}x"])


if __name__ == "__main__":
    main()
