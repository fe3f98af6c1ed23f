"""Kills runs that save at every step, at random moments, and checks that no checkpoint is lost."""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from harness import MOXIE, SMALL_RUN, print_heading, print_row

# Each job's number of ranks, parallel layout, and share of the kills.
JOBS = ((1, "", 0.5), (2, "parallel.ep=2", 0.3), (4, "parallel.pp=2 parallel.ep=2", 0.2))


def command_for(ranks: int, layout: str, out: Path, *settings: str) -> list[str]:
    mpirun = f"mpirun --allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1 -n {ranks}"
    usual = f"{layout} train.steps=1e6 checkpoint.every=1 checkpoint.keep=1 log.every=1"
    start = [*mpirun.split(), MOXIE] if ranks > 1 else [MOXIE]
    return [*start, "train", *SMALL_RUN, *usual.split(), f"out={out}", *settings]


def newest(out: Path) -> int:
    return max((int(p.parent.name[5:]) for p in out.glob("checkpoints/*/manifest.json")), default=0)


def family(process: int) -> list[int]:
    """Return the process and its children, which mpirun puts in separate process groups."""
    tasks = Path(f"/proc/{process}/task").iterdir()
    return [process, *(int(c) for task in tasks for c in (task / "children").read_text().split())]


def is_running(process: int) -> bool:
    with suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{process}/status").read_text()
    return False


def run_and_kill(command: list[str], log: Path, dice: random.Random) -> None:
    """Start the job, and kill it at a random moment.

    One kill in five comes during startup. Of the others, half kill the whole job and half one rank.
    """
    with log.open("w") as stream:
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream)
    early = dice.random() < 0.2
    while ("folder " if early else "step ") not in log.read_text() and job.poll() is None:
        if early and dice.random() < 0.02:
            break
        time.sleep(0.001)
    time.sleep(0 if early else dice.uniform(0, 0.15))
    if job.poll() is not None:
        sys.exit(f"The job ended by itself:\n{log.read_text()}")
    processes = family(job.pid)
    takes_all = early or len(processes) == 1 or dice.random() < 0.5
    for process in processes if takes_all else [dice.choice(processes[1:])]:
        with suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    job.wait(timeout=120)
    while any(map(is_running, processes)):
        time.sleep(0.01)


def outcome(out: Path) -> tuple[list[float], list[bytes]]:
    lines = (out / "metrics.jsonl").read_text().splitlines()
    shards = sorted(out.glob(f"checkpoints/step-{newest(out):012}/*.safetensors"))
    return [json.loads(line)["loss"] for line in lines], [path.read_bytes() for path in shards]


def survive(ranks: int, layout: str, kills: int, work: Path, dice: random.Random) -> list[str]:
    out, log, torn = work / "run", work / "log", 0
    for _ in range(kills):
        before = newest(out)
        background = f"checkpoint.background={dice.choice(['true', 'false'])}"
        run_and_kill(command_for(ranks, layout, out, background), log, dice)
        said = log.read_text()
        resumed = re.search(r"resuming from the checkpoint of step (\d+)", said)
        began_at = int(resumed[1]) if resumed else 0 if "\nstep " in said else before
        if newest(out) < before or began_at != before or "damaged" in said:
            sys.exit(f"The checkpoint of step {before} was lost:\n{said}")
        torn += any(not (f / "manifest.json").exists() for f in out.glob("checkpoints/*"))
    end = (f"train.stop_after={newest(out) + 1}", "checkpoint.every=1e6")
    for folder in out, work / "whole":
        subprocess.run(command_for(ranks, layout, folder, *end), capture_output=True, check=True)
    if outcome(out) != outcome(work / "whole"):
        sys.exit("The run that was killed differs from an unbroken one.")
    return [str(ranks), str(kills), str(torn), f"{newest(out):,}", "0", "bit for bit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)
    print_heading(
        "Ranks", "Kills", "During a save", "Steps", "Checkpoints lost", "Against an unbroken run"
    )
    for ranks, layout, share in JOBS:
        with tempfile.TemporaryDirectory() as work:
            print_row(survive(ranks, layout, round(share * arguments.kills), Path(work), dice))


if __name__ == "__main__":
    main()
