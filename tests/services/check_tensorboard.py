"""Compares what TensorBoard shows with the metrics. tensorboard.sh runs it.

Its three readers are each used afresh, and kept open across a kill and a resume. Step times tell a
step that was run again from the one that it replaces.
"""

import json
import logging
import math
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util import tensor_util

MOXIE, WORK = sys.argv[1], Path(sys.argv[2])
RUNS, TEXT, PORT = WORK / "runs", WORK / "<script>.txt", 6006
SETTINGS = """
    model.hidden_size=32 model.intermediate_size=40 model.moe_intermediate_size=12
    model.q_lora_rank=16 model.kv_lora_rank=12 model.num_attention_heads=2 model.index_topk=10
    train.seq_len=16 train.threads=1 precision=mxfp8 mxfp8.report_every=10 eval.every=7
    eval.sequences=2 log.expert_load_every=3 lease.seconds=2
""".split()
GROUPS = {
    "loss": "loss lm_loss mtp_loss indexer_loss balance_loss val_loss",
    "optimizer": "grad_norm lr skipped_steps",
    "speed": "step_time_s tokens_per_s model_tflops_per_device",
    "use": "tokens peak_bytes bytes_sent",
}

Scalars = dict[str, list[tuple[int, float]]]
Reader = Callable[[], Scalars]


def scalars_of(line: dict[str, Any]) -> dict[str, float]:
    values = {f"{g}/{k}": line[k] for g, keys in GROUPS.items() for k in keys.split() if k in line}
    if loads := line.get("expert_load"):
        ratios = [max(load) * len(load) / sum(load) for load in loads]
        values |= {f"imbalance/moe_layer_{i:02}": ratio for i, ratio in enumerate(ratios)}
        values["experts/imbalance_max"] = max(ratios)
        values["experts/imbalance_mean"] = sum(ratios) / len(ratios)
        values["experts/idle_share"] = sum(x.count(0) for x in loads) / sum(map(len, loads))
    for operand in ("input", "weight", "gradient") if "mxfp8" in line else ():
        for measure in ("underflow", "error"):
            layers = [layer[operand][measure] for layer in line["mxfp8"].values()]
            values[f"mxfp8/{operand}_{measure}_max"] = max(layers)
            values[f"mxfp8/{operand}_{measure}_mean"] = sum(layers) / len(layers)
    return values


def metrics(run: Path) -> Scalars:
    printed = subprocess.run([MOXIE, "metrics", run], stdout=subprocess.PIPE, check=True).stdout
    scalars: Scalars = {}
    for line in map(json.loads, printed.splitlines()):
        for tag, value in scalars_of(line).items():
            scalars.setdefault(tag, []).append((line["step"], value))
    return scalars


def library_reader(run: Path) -> Reader:
    events = event_accumulator.EventAccumulator(str(run / "tensorboard"), {"scalars": 0})

    def read() -> Scalars:
        tags = events.Reload().Tags()["scalars"]
        return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags}

    return read


def slow_server_reader(run: Path) -> Reader:
    """What `tensorboard --load_fast=false` reads with."""
    events = plugin_event_accumulator.EventAccumulator(
        str(run / "tensorboard"), tensor_size_guidance={"scalars": 0}
    )

    def read() -> Scalars:
        return {
            tag: [
                (e.step, tensor_util.make_ndarray(e.tensor_proto).item())
                for e in events.Tensors(tag)
            ]
            for tag in events.Reload().PluginTagToContent("scalars")
        }

    return read


def ask_server(route: str, **query: str) -> Any:
    url = f"http://127.0.0.1:{PORT}/data/plugin/{route}?{urllib.parse.urlencode(query)}"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return json.load(reply)


def data_server_reader(run: Path) -> Reader:
    name = f"{run.name}/tensorboard"

    def read() -> Scalars:
        try:
            return {
                tag: [(p[1], p[2]) for p in ask_server("scalars/scalars", run=name, tag=tag)]
                for tag in ask_server("scalars/tags").get(name, {})
            }
        except OSError:  # it is still starting
            return {}

    return read


def difference(shown: Scalars, expected: Scalars) -> str | None:
    for tag in sorted(shown.keys() | expected.keys()):
        ours, theirs = expected.get(tag, []), shown.get(tag, [])
        if len(ours) != len(theirs) or not all(
            a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=2e-7)  # events hold FP32
            for a, b in zip(ours, theirs, strict=True)
        ):
            return f"{tag} is {theirs}, not {ours}"
    return None


def wait_until(what: str, problem: Callable[[], object], pause: float = 0.5) -> None:
    deadline = time.monotonic() + 90
    while found := problem():
        if time.monotonic() > deadline:
            sys.exit(f"{what}: {found}")
        time.sleep(pause)


def expect_metrics(run: Path, readers: list[Reader]) -> None:
    expected = metrics(run)
    for read in readers:
        wait_until(f"{run.name}, {read.__qualname__}", lambda r=read: difference(r(), expected))


def steps_in(scalars: Scalars) -> int:
    return len(scalars.get("loss/loss", []))


def start(run: Path, *settings: str) -> subprocess.Popen[bytes]:
    command = [MOXIE, "train", *SETTINGS, f"data.path={TEXT}", f"out={run}", *settings]
    with open(WORK / "train.log", "ab") as log:
        return subprocess.Popen(command, stderr=log)


def train(run: Path, *settings: str) -> None:
    if start(run, *settings).wait():
        sys.exit((WORK / "train.log").read_text())


def kill_when(job: subprocess.Popen[bytes], not_yet: Callable[[], object]) -> None:
    wait_until("the job did not get there", not_yet, pause=0.02)
    job.kill()
    job.wait()


def resume_for_one_flush(run: Path, settings: list[str], read: Reader) -> None:
    """Resume on a bucket, and kill the job once its only flush has stored step 21.

    On a busy machine that flush may come late and hold several steps, so the job is tried again.
    """
    for _ in range(5):
        job = start(run, *settings, "storage=bucket", "log.flush_seconds=1e6")
        deadline, stored = time.monotonic() + 20, False
        while not stored and time.monotonic() < deadline:
            time.sleep(0.02)
            stored = steps_in(read()) == 21 == steps_in(metrics(run))
        job.kill()
        job.wait()
        if stored:
            return
    sys.exit(f"no flush stored step 21 alone: {steps_in(read())} and {steps_in(metrics(run))}")


def check(first: str, then: str) -> None:
    """A run saves at step 20, is killed after step 90, and ends at step 50."""
    run = RUNS / f"{first}-{then}"
    endless = ["train.steps=1e6", "checkpoint.every=1e6", f"storage={first}"]
    train(run, *endless, "train.stop_after=20")
    endless.append("eval.every=0")  # or a best validation loss would be saved
    kill_when(start(run, *endless, "log.flush_seconds=0"), lambda: steps_in(metrics(run)) < 90)
    if first == "disk":
        with open(max((run / "tensorboard").iterdir()), "r+b") as newest:
            newest.truncate(newest.seek(0, 2) - 100)

    watching = [library_reader(run), slow_server_reader(run), data_server_reader(run)]
    for read in watching:
        wait_until(f"{read.__qualname__} lacks the killed run", lambda r=read: steps_in(r()) <= 50)
    if then == "bucket":
        resume_for_one_flush(run, endless, watching[0])
        expect_metrics(run, watching[:2])
        del watching[:2]  # a job this short removes the files that they are at
    train(run, "train.steps=50", "checkpoint.every=4", f"storage={then}")
    assert steps_in(metrics(run)) == 50

    copy = shutil.copytree(run / "tensorboard", WORK / "copy" / "tensorboard").parent
    copy = copy.rename(RUNS / f"{run.name}-afresh")
    expect_metrics(run, [*watching, library_reader(copy), slow_server_reader(copy)])
    expect_metrics(run, [data_server_reader(copy)])
    texts = ask_server("text/text", run=f"{copy.name}/tensorboard", tag="recipe")
    assert [text["step"] for text in texts] == [1, 21], texts
    assert "steps: 50" in texts[1]["text"] and "&lt;script&gt;" in texts[1]["text"], texts
    print(f"killed on a {first}, resumed on a {then}: {len(metrics(run))} tags agree in 3 readers")


def main() -> None:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of each restart
    RUNS.mkdir()
    TEXT.write_text("the router sends each token to experts.\n" * 300)
    options = f"--port={PORT} --host=127.0.0.1 --load_fast=true --reload_interval=1".split()
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={RUNS}", *options]
    with subprocess.Popen([*command, "--samples_per_plugin=scalars=1000000"]) as server:
        try:
            for first in ("disk", "bucket"):
                for then in ("disk", "bucket"):
                    check(first, then)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
