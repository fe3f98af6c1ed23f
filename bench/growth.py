"""Measure the cost of ten times the data, files, tensors or steps, and a long run's memory."""

import argparse
import json
import random
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import BENCH, MOXIE, SMALL_RUN, Cost, measure, print_heading, print_row

TOKENIZER = f"data.tokenizer={BENCH.parent / 'tests/fixtures/data_v1'}"
Commands = dict[str, list[str]]  # each operation's name and `moxie` arguments, in running order


def write_documents(path: Path, megabytes: int) -> None:
    words = (BENCH.parent / "LICENSE").read_text().split()
    dice = random.Random(0)
    lines = [json.dumps({"text": " ".join(dice.choices(words, k=300))}) + "\n" for _ in range(500)]
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.writelines(dice.sample(lines, len(lines)))


def train(*settings: str) -> list[str]:
    return ["train", *SMALL_RUN, "out=run", *settings]


def with_data(work: Path, megabytes: int) -> Commands:
    write_documents(work / "text.jsonl", megabytes)
    data = ("data.mock=false", "data.path=set", TOKENIZER, "model.vocab_size=512", "train.steps=10")
    return {
        "prepare": ["data", "data.path=text.jsonl", TOKENIZER, "--out", "set"],
        "start training": train(*data),
    }


def with_files(work: Path, count: int) -> Commands:
    for i in range(count):
        folder = work / "texts" / str(i // 1000)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{i}.txt").write_text(f"This is file {i}. " * 20)
    data = ("data.mock=false", "data.path=texts", "data.cache=cache", "train.steps=10")
    return {"start training": train(*data)}


def with_tensors(_: Path, count: int) -> Commands:
    """Return commands for a model of about `count` tensors: 3 per expert in 10 MoE layers."""
    shape = ("model.num_hidden_layers=11", f"model.n_routed_experts={count // 30}")
    return {
        "plan": ["plan", *SMALL_RUN, *shape, "--hardware", "h100"],
        "step and save": train(*shape, "train.steps=2", "train.stop_after=1"),
        "resume, step and save": train(*shape, "train.steps=2"),
        "export": ["export", "run", "model"],
        "import and step": [
            "train",
            "model.weights=model",
            *SMALL_RUN[-4:],
            "train.steps=1",
            "checkpoint.every=0",
        ],
    }


def with_steps(_: Path, steps: int) -> Commands:
    usual = (f"train.steps={steps + 1}", "checkpoint.every=100", "checkpoint.keep=0")
    return {
        "train, keeping every 100th": train(*usual, f"train.stop_after={steps}"),
        "resume": train(*usual),
        "report": ["report", "run"],
    }


def costs_at(count: int, commands_for: Callable[[Path, int], Commands]) -> dict[str, Cost]:
    """Return each command's cost in the faster of two runs. A VM's first page faults are slow."""
    tries = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as work:
            commands = commands_for(Path(work), count)
            tries.append({name: measure(words, Path(work)) for name, words in commands.items()})
    return {name: min((t[name] for t in tries), key=lambda c: c.seconds) for name in tries[0]}


def growth(small: float, large: float, form: str, unit: str) -> str:
    return f"{small:{form}} to {large:{form}} {unit} ({large / small:.1f}x)"


def compare(unit: str, size: int, commands_for: Callable[[Path, int], Commands]) -> None:
    costs = [costs_at(count, commands_for) for count in (size, 10 * size)]
    for name, small in costs[0].items():
        large = costs[1][name]
        time = growth(small.seconds, large.seconds, ".2f", "s")
        memory = growth(small.megabytes, large.megabytes, ".0f", "MB")
        print_row([f"{size:,} to {10 * size:,} {unit}", name, time, memory])


def anonymous_kibibytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0])


def watch_memory(steps: int, *settings: str) -> list[str]:
    """Return the peak anonymous memory in each fifth of a run that validates, saves and logs."""
    usual = f"""data.mock=false data.path={BENCH.parent / "LICENSE"} train.steps={steps}
        log.every=10 precision=mxfp8 checkpoint.every=200 eval.every=100 eval.sequences=2"""
    peaks = [0] * 5
    with tempfile.TemporaryDirectory() as work:
        command = [MOXIE, *train(*usual.split(), *settings)]
        with subprocess.Popen(command, cwd=work, stderr=subprocess.PIPE, text=True) as job:
            assert job.stderr
            for line in job.stderr:
                step = int(line[5:].split("/")[0]) if line.startswith("step ") else steps
                if step < steps - 200:  # the job may exit before a later line is read
                    part = step * len(peaks) // steps
                    peaks[part] = max(peaks[part], anonymous_kibibytes(job.pid))
        if job.returncode:
            raise SystemExit(f"{command} failed")
    return [f"{peak:,} KiB" for peak in peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20000, help="of the long runs")
    steps = parser.parse_args().steps
    print_heading("Size", "Work", "Time", "Peak resident")
    compare("MB of JSON Lines", 50, with_data)
    compare("text files", 10000, with_files)
    compare("tensors", 6000, with_tensors)
    compare("steps", 2000, with_steps)
    print_heading("Storage", *(f"To step {steps * (i + 1) // 5:,}" for i in range(5)))
    for storage in "disk", "bucket":
        print_row([storage, *watch_memory(steps, f"storage={storage}", "log.flush_seconds=1")])


if __name__ == "__main__":
    main()
