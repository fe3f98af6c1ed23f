"""Compare planned step times and peak memory with real runs on this machine.

The benchmark first measures the time and memory of the planner itself.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import (
    BUILD,
    MPIRUN,
    WORKLOADS,
    arguments_for,
    measure_machine,
    print_heading,
    print_row,
    start_moxie,
    wait_for,
)


@dataclass(frozen=True)
class Case:
    """A run to plan and then time. No case has a shape that `moxie machine` calibrates on."""

    workload: str
    changes: dict[str, object] = field(default_factory=dict)
    ranks: int = 1


ONE_THREAD: dict[str, object] = {"train.threads": 1}
CASES = {
    **{f"`{name}`": Case(name) for name in WORKLOADS},
    "`mini` in FP32": Case("mini", {"precision": "fp32", "optimizer.state": "fp32"}),
    "`mini` in MXFP8, with MTP and the indexer's loss": Case(
        "mini", {"precision": "mxfp8", "model.num_nextn_predict_layers": 1, "loss.indexer": 0.01}
    ),
    "`between`, recomputed, in 8 passes of 256 tokens": Case(
        "between",
        {
            "train.recompute": "full",
            "train.seq_len": 256,
            "train.global_batch": 8,
            "train.micro_batch": 1,
        },
    ),
    "`v3` with `lean` state, on 512 tokens": Case(
        "v3", {"optimizer.state": "lean", "train.seq_len": 512, "train.global_batch": 1}
    ),
    "`v3` on one thread, saving in the background": Case(
        "v3", {**ONE_THREAD, "checkpoint.every": 4}
    ),
    "`between` on two expert ranks": Case("between", {**ONE_THREAD, "parallel.ep": 2}, ranks=2),
    "`v3` on two stages": Case(
        "v3", {**ONE_THREAD, "parallel.pp": 2, "train.global_batch": 4}, ranks=2
    ),
}
STEPS = 4

LARGE_JOB = (
    "deepseek-v3 --hardware H800 --devices 2048 "
    "precision=mxfp8 train.seq_len=4096 train.global_batch=16384"
)
QUESTIONS = (
    "parallel.pp=16 parallel.ep=64 train.recompute=selective",
    "parallel.pp=16 parallel.vp=4 parallel.tp=8 parallel.ep=64",
    "parallel.ep=256 parallel.shard=parameters",
    "parallel.pp=64 parallel.ep=32",
    "--search",
)


def time_planning(question: str, turns: int) -> None:
    command = [str(BUILD / "moxie"), "plan", *f"{LARGE_JOB} {question}".split()]
    seconds = []
    for _ in range(turns):
        start = time.monotonic()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        usage = wait_for(process)
        seconds.append(time.monotonic() - start)
        if process.returncode:
            sys.exit(f"the plan with {question} failed")
    print_row([f"`{question}`", f"{max(seconds):.2f}", f"{usage.ru_maxrss * 1024 / 1e6:.0f}"])


def plan(case: Case, profile: Path) -> dict[str, Any]:
    command = [
        str(BUILD / "moxie"),
        "plan",
        "--json",
        f"--hardware={profile}",
        f"--devices={case.ranks}",
        *arguments_for(WORKLOADS[case.workload], STEPS, case.changes),
    ]
    result: dict[str, Any] = json.loads(subprocess.check_output(command))
    return result


@dataclass(frozen=True)
class Outcome:
    seconds: float
    forecast: float
    resident_bytes: int
    planned_bytes: int


def try_case(name: str, profile: Path) -> Outcome:
    case = CASES[name]
    planned = plan(case, profile)
    launcher = MPIRUN if case.ranks > 1 else ()
    run = start_moxie(WORKLOADS[case.workload], STEPS, case.changes, launcher).finish()
    if run.steps[-1]["peak_bytes"] != planned["arena_bytes"]:
        sys.exit(f"{name}: the arena is not as planned")
    return Outcome(
        statistics.median(run.seconds),
        planned["step_time_s"],
        run.resident_bytes,
        planned["peak_bytes"],
    )


def report(name: str, outcomes: list[Outcome]) -> None:
    errors = [outcome.forecast / outcome.seconds - 1 for outcome in outcomes]
    memory = max(outcomes, key=lambda outcome: outcome.resident_bytes)
    print_row(
        [
            name,
            f"{statistics.median(outcome.seconds for outcome in outcomes):.2f}",
            f"{statistics.median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%})",
            f"{memory.resident_bytes / 1e9:.3f}",
            f"{memory.planned_bytes / memory.resident_bytes - 1:+.1%}",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3, help="each measures the machine afresh")
    parser.add_argument("--planning-only", action="store_true", help="train nothing")
    arguments = parser.parse_args()
    turns = arguments.turns
    print_heading(f"`{LARGE_JOB}`", "Slowest turn, s", "Resident peak, MB")
    for question in QUESTIONS:
        time_planning(question, turns)
    if arguments.planning_only:
        return
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "machine.yaml"
        for _ in range(turns):
            measure_machine("--out", str(profile))
            for name in CASES:
                outcomes[name].append(try_case(name, profile))
    print_heading("Run", "Step, s", "Forecast's error", "Resident peak, GB", "Plan's error")
    for name, results in outcomes.items():
        report(name, results)


if __name__ == "__main__":
    main()
