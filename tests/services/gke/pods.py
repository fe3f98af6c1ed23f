"""The checks of pods.sh, which has made the hosts and works in the current folder."""

import json
import os
import re
import secrets
import signal
import uuid
from pathlib import Path

from kubelet import Cluster, Pod, children, start_attempt
from manifests import HOSTILE, SMALL_MODEL, Manifest, moxie, print_manifest, wait_for

TOLERANCE = 1e-4
RANKS_PER_POD = 2
# Routing is random and attention selects every key, so rounding cannot change a top-k choice.
TRAINING = [
    *SMALL_MODEL,
    *"train.global_batch=4 optimizer.warmup=0 optimizer.eps=1e-5 eval.sequences=0".split(),
    *"train.force_balance=true model.index_topk=16 loss.indexer=0".split(),
]
TOKEN, KEY = "hf_" + secrets.token_hex(17), secrets.token_hex(24)
CLUSTER = Cluster(
    Path(os.environ["MOXIE_PROGRAM"]), {"tokens": {"HF_TOKEN": TOKEN}, "job-key": {"key": KEY}}
)
RUN = CLUSTER.bucket / HOSTILE
GREETING = HOSTILE + "\nsecond line"


def job_manifest(*further: str) -> Manifest:
    variables = {"NCCL_TOPO_DUMP_FILE": GREETING}
    recipe = {"extends": "tiny", "out": f"/bucket/{HOSTILE}", "env": variables}
    Path("job.yaml").write_text(json.dumps(recipe))
    settings = f"""gke.bucket=ours gke.secret=tokens data.path=gs://ours/text.txt parallel.ep=4
        launch.devices_per_node={RANKS_PER_POD} checkpoint.every=1 checkpoint.keep=0 log.every=1
        lease.seconds=3 env.NCCL_DEBUG=INFO env.OMP_WAIT_POLICY=passive"""
    return print_manifest(
        "job", "GB200", 2 * RANKS_PER_POD, "job.yaml", *TRAINING[1:], *settings.split(), *further
    )


def start(manifest: Manifest, cluster: Cluster = CLUSTER) -> list[Pod]:
    return start_attempt(manifest, cluster, str(uuid.uuid4()))


def finish(pods: list[Pod], status: int) -> None:
    statuses = [pod.wait() for pod in pods]
    assert set(statuses) == {status}, "\n".join([str(statuses), *(pod.output for pod in pods)])


def wait_for_step(pods: list[Pod]) -> None:
    def has_stepped() -> bool:
        assert all(pod.process.poll() is None for pod in pods), "".join(p.output for p in pods)
        return bool(re.search(r"step \d+/", pods[0].output))

    wait_for("a step", has_stepped)


def variables_of(process: int) -> dict[str, str]:
    entries = Path(f"/proc/{process}/environ").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


def ranks_of(pod: Pod) -> dict[int, int]:
    """Each rank's process."""
    processes = {child: variables_of(child) for child in children(pod.first_process)}
    return {int(v["RANK"]): process for process, v in processes.items() if "RANK" in v}


def rendezvous_secret(pods: list[Pod]) -> str:
    ranks = [variables_of(process) for pod in pods for process in ranks_of(pod).values()]
    assert sorted(int(v["RANK"]) for v in ranks) == list(range(2 * RANKS_PER_POD))
    for v in ranks:
        assert int(v["LOCAL_RANK"]) == int(v["RANK"]) % RANKS_PER_POD
        assert (v["NCCL_TOPO_DUMP_FILE"], v["HF_TOKEN"]) == (GREETING, TOKEN)
        # The plugin's script is read, and the recipe wins over it and over the manifest.
        assert (v["NCCL_NET"], v["NCCL_DEBUG"]) == ("gIB", "INFO")
    (secret,) = {v["MOXIE_JOB_SECRET"] for v in ranks}
    return secret


def check_stub(manifest: Manifest) -> None:
    stub = Path("stub")
    stub.write_text("#!/bin/sh\nexit 7\n")
    stub.chmod(0o755)
    pods = start(manifest, Cluster(stub, CLUSTER.secrets))
    finish(pods, 7)
    assert "set_nccl_env.sh is missing" in pods[1].output


def check_bad_input(manifest: Manifest) -> None:
    pods = start(manifest)
    finish(pods, 2)
    assert "/bucket/text.txt" in pods[0].output


def losses(folder: Path) -> list[float]:
    """On a bucket they are in segments, and a later attempt's replace an earlier one's."""
    paths = sorted(folder.glob("metrics/*.jsonl")) or [folder / "metrics.jsonl"]
    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    by_step = {line["step"]: line["loss"] for line in lines if "loss" in line}
    return [by_step[step] for step in range(1, len(by_step) + 1)]


def check_training(manifest: Manifest) -> list[str]:
    """One run in three attempts: pre-empted, failed and finished. Returns their secrets."""
    text = CLUSTER.bucket / "text.txt"
    text.write_text(" ".join(f"{i} squared is {i * i}." for i in range(200)))

    first = start(manifest)
    wait_for_step(first)
    used = [rendezvous_secret(first)]
    os.kill(first[1].first_process, signal.SIGTERM)
    finish(first, 143)
    stopped = re.search(r"stopped after step (\d+) \(saved\)", first[0].output)
    assert stopped, first[0].output

    # As for a manifest that was applied by hand, there is no key.
    second = start(manifest, Cluster(CLUSTER.program, {"tokens": CLUSTER.secrets["tokens"]}))
    wait_for_step(second)
    used.append(rendezvous_secret(second))
    os.kill(ranks_of(second[1])[3], signal.SIGKILL)
    assert [pod.wait() for pod in second] == [1, 137], second[0].output + second[1].output
    assert f"resuming from the checkpoint of step {stopped[1]}" in second[0].output

    end = f"train.stop_after={int(re.findall(r'step ([0-9]+)/', second[0].output)[-1]) + 2}"
    third = start(job_manifest(end))
    finish(third, 0)
    assert "resuming from the checkpoint" in third[0].output
    assert used[0].startswith(KEY) and used[0] != KEY

    moxie("train", *TRAINING, f"data.path={text}", "data.cache=cache", "out=alone", end)
    worst = max(abs(a / b - 1) for a, b in zip(losses(RUN), losses(Path("alone")), strict=True))
    print(f"{len(losses(RUN))} steps of 4 ranks are within {worst:.1e} of one CPU rank's")
    assert worst < TOLERANCE

    for pod in first + second + third:
        segments = sorted(
            p for p in (RUN / "logs").rglob("*") if pod.name in str(p) and p.is_file()
        )
        kept = "".join(path.read_text() for path in segments)
        assert pod.output.splitlines()[-1] in kept, f"{pod.name}: {kept}"
    return used


def check_nothing_is_left(manifest: Manifest, hidden: list[str]) -> None:
    assert not CLUSTER.forbidden.read_text(), CLUSTER.forbidden.read_text()
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not any(path.name == "pwned" for path in files)
    for text in [manifest.text.encode(), *(path.read_bytes() for path in files)]:
        assert not any(secret.encode() in text for secret in hidden)


def main() -> None:
    CLUSTER.bucket.mkdir()
    manifest = job_manifest()
    check_stub(manifest)
    Path("gib/scripts").mkdir(parents=True)
    Path("gib/scripts/set_nccl_env.sh").write_text("export NCCL_NET=gIB NCCL_DEBUG=VERSION\n")
    check_bad_input(manifest)
    used = check_training(manifest)
    check_nothing_is_left(manifest, [TOKEN, KEY, *used])
    print("The pods trained, stopped, failed and resumed as they should.")


if __name__ == "__main__":
    main()
