"""What the benchmarks share: the workloads, and running Moxie on them."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
BUILD = BENCH.parent / "build"


@dataclass(frozen=True)
class Workload:
    name: str
    sequences: int
    tokens: int

    @property
    def config(self) -> Path:
        return BENCH / "workloads" / f"{self.name}.json"

    @property
    def has_indexer(self) -> bool:
        return "index_topk" in json.loads(self.config.read_text())


WORKLOADS = {
    w.name: w
    for w in (
        Workload("mini", 2, 1024),
        Workload("long", 1, 8192),
        Workload("wide", 1, 1024),
        Workload("between", 2, 1024),
        Workload("v3", 2, 1024),
    )
}


@dataclass(frozen=True)
class Run:
    """Steps leave out the first, which touches new memory."""

    steps: list[dict[str, Any]]
    usage: resource.struct_rusage
    trace: dict[str, Any]

    @property
    def seconds(self) -> list[float]:
        return [step["step_time_s"] for step in self.steps]

    @property
    def resident_bytes(self) -> int:
        return self.usage.ru_maxrss * 1024


def wait_for(process: subprocess.Popen[bytes]) -> resource.struct_rusage:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage


def describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status}, perhaps for want of memory"
    return f"exited with status {status}"


def run_moxie(workload: Workload, steps: int, changes: Mapping[str, object] | None = None) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings: dict[str, object] = {
            "model.config": workload.config,
            "data.mock": "true",
            "precision": "bf16",
            "optimizer.state": "bf16",
            "train.seq_len": workload.tokens,
            "train.global_batch": workload.sequences,
            # The last step of a run reports on MXFP8's numerics, which a usual step does not.
            "train.steps": steps + 2,
            "train.stop_after": steps + 1,
            **({"loss.indexer": 0} if workload.has_indexer else {}),
            "checkpoint.every": 0,
            "out": folder / "run",
            **(changes or {}),
        }
        command = [str(BUILD / "moxie"), "train", *(f"{k}={v}" for k, v in settings.items())]
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(command, stderr=log)
            usage = wait_for(process)
        if process.returncode:
            cause = describe_exit(process.returncode)
            sys.exit(f"Moxie {cause} on {workload.name}:\n{(folder / 'log').read_text()}")
        lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()
        trace = folder / "run" / "trace.json"
        profile = json.loads(trace.read_text()) if trace.exists() else {}
    run = Run([json.loads(line) for line in lines[1:]], usage, profile)
    if run.steps[-1]["skipped_steps"]:
        sys.exit(f"Moxie skipped a non-finite step of {workload.name}, so its times do not count")
    return run


def measure_machine(*settings: str) -> dict[str, Any]:
    command = [str(BUILD / "moxie"), "machine", "--json", *settings]
    machine: dict[str, Any] = json.loads(subprocess.check_output(command))
    return machine


def median_seconds(runs: Iterable[Run]) -> float:
    return statistics.median(s for run in runs for s in run.seconds)


def print_heading(*columns: str) -> None:
    print()
    print_row(columns)
    print("|---" * len(columns) + "|")


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
