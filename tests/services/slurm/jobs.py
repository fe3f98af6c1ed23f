"""The checks of slurm.sh. Each has nodes of its own, and they run side by side."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batch import Job, moxie, preempt, run, submit, submit_by_hand

TOLERANCE = 1e-4
# Routing is random and attention selects every key, so rounding cannot change a top-k choice.
TRAINING = """model.hidden_size=32 model.intermediate_size=40 model.moe_intermediate_size=12
    model.q_lora_rank=16 model.kv_lora_rank=12 model.num_attention_heads=2 model.index_topk=16
    model.num_hidden_layers=2 model.first_k_dense_replace=1 model.initializer_range=0.15
    train.seq_len=16 precision=fp32 train.global_batch=4 train.steps=1000000 optimizer.warmup=0
    optimizer.eps=1e-5 train.force_balance=true loss.indexer=0
    eval.sequences=0 data.path=text.txt""".split()

# To sbatch, to a shell, to YAML and to a page, each part means something.
HOSTILE = "a 'b' \"c\" $(touch pwned) `touch pwned` ${HOME} %j %% #: {x}, <script>é"
NAME, GREETING = HOSTILE + " \\", HOSTILE + "\\\n#SBATCH --hold\nEND_OF_RECIPE\r\nx"


def write_recipe(name: str, out: str) -> str:
    """One variable goes in the script, and the other in the job's environment."""
    variables = {"NCCL_TOPO_DUMP_FILE": GREETING, "HI": GREETING}
    Path(name).write_text(json.dumps({"extends": "tiny", "out": out, "env": variables}))
    return name


def losses(folder: str) -> list[float]:
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line["loss"] for line in lines]


def saved_steps(job: Job) -> list[str]:
    """Checks that each attempt went on from the step at which the one before saved."""
    saved = re.findall(r"stopped after step (\d+) \(saved\)", job.output)
    resumed = re.findall(r"resuming from the checkpoint of step (\d+)", job.output)
    assert saved[:-1] == resumed, job.output
    return saved


def cancel(job: Job, restarts: int) -> int:
    """Gives the step at which it saved."""
    run("scancel", job.id)
    job.expect_end("CANCELLED", 143, restarts)
    assert len(saved_steps(job)) == restarts + 1, job.output
    return int(saved_steps(job)[-1])


def check_gpu_ranks(job: Job) -> str:
    """Gives their secret."""
    ranks = sorted(job.ranks().values(), key=lambda v: v["RANK"])
    places = [(v["RANK"], v["LOCAL_RANK"], v["SLURMD_NODENAME"]) for v in ranks]
    assert places == [(str(r), str(r % 2), ["gpu2", "gpu1"][r // 2]) for r in range(4)], places
    assert all(v["HI"] == v["NCCL_TOPO_DUMP_FILE"] == GREETING for v in ranks)
    assert all(v["MASTER_ADDR"] == "gpu2" for v in ranks)
    (secret,) = {v["MOXIE_JOB_SECRET"] for v in ranks}
    return secret


def check_gpus() -> list[str]:
    """Two nodes of two emulated GPUs are pre-empted with no grace time. Gives the secrets."""
    out = HOSTILE + "\nsecond line"
    settings = f"""--hardware GB200 --devices 4 launch.devices_per_node=2 parallel.ep=4
        env.NCCL_SOCKET_IFNAME=eth0 slurm.segment=0
        launch.restarts=0 launch.program={os.environ["MOXIE_PROGRAM"]}"""
    arguments = [write_recipe("gpus.yaml", out), *TRAINING, *settings.split(), "--name", NAME]
    job = submit(*arguments)
    assert job.field("JobName") == NAME
    job.wait_for_step(0)
    used = [check_gpu_ranks(job)]
    preempt("gpu1")
    job.wait_for_step(1)
    used.append(check_gpu_ranks(job))
    assert used[0] != used[1] and len(used[0]) >= 32
    last = cancel(job, restarts=1)

    logs = [path.read_text() for path in Path(out, "logs").glob("*.log")]
    assert len(logs) == 4 and sum("(saved)" in log for log in logs) == 2, logs
    moxie("train", "tiny", *TRAINING, "out=alone", f"train.stop_after={last}")
    worst = max(abs(a / b - 1) for a, b in zip(losses(out), losses("alone"), strict=True))
    print(f"Pre-empted on 4 emulated GPUs: {last} steps are within {worst:.1e} of one CPU rank's.")
    assert worst < TOLERANCE
    return used


def reach_time_limit(job: Job) -> None:
    """Slurm looks at the time twice a minute, and the ranks need not work until then."""
    ranks = job.ranks()
    for rank in ranks:
        os.kill(rank, signal.SIGSTOP)
    run("scontrol", "update", f"JobId={job.id}", "TimeLimit=30")
    job.wait_for("time is nearly up")
    run("scontrol", "update", f"JobId={job.id}", "TimeLimit=120")
    for rank in ranks:
        os.kill(rank, signal.SIGCONT)


def check_cpus() -> None:
    """On one node, two MPI ranks are pre-empted with a grace time, and run out of time."""
    settings = """--devices 2 train.threads=1 slurm.partition=graceful slurm.options=--nodelist=cpu1
        launch.hours=2 launch.grace=1800 launch.restarts=1"""
    arguments = [write_recipe("cpus.yaml", "cpus"), *TRAINING, *settings.split()]
    job = submit(*arguments)
    job.wait_for_step(0)
    assert [v["HI"] for v in job.ranks().values()] == [GREETING] * 2
    preempt("cpu1")
    job.wait_for("pre-empted; requeuing")
    job.wait_for_step(1)
    reach_time_limit(job)
    job.wait_for(r"time is up \(restart 1 of 1\); requeuing")
    job.wait_for_step(2)
    last = cancel(job, restarts=2) + 2

    submit(*arguments, f"train.stop_after={last}").expect_end("COMPLETED", 0, restarts=0)
    assert len(losses("cpus")) == last
    print("On CPUs the job was pre-empted, ran out of time and was cancelled, and lost no step.")


def check_failures() -> None:
    """These scripts are written first, and submitted with plain sbatch."""
    stub = Path(HOSTILE + ".sh").absolute()
    stub.write_text("#!/bin/sh\nexit 7\n")
    stub.chmod(0o755)
    common = ["tiny", *TRAINING, "slurm.options=--nodelist=cpu2", "--name", NAME]
    job = submit_by_hand(
        "stub.sh", *common, "out=stub", "launch.restarts=1", f"launch.program={stub}"
    )
    assert job.field("JobName") == NAME
    job.expect_end("FAILED", 7, restarts=1)

    job = submit_by_hand("bad.sh", *common, "out=bad", "data.path=missing.txt")
    job.expect_end("FAILED", 2, restarts=0)
    assert "missing.txt" in job.output
    print("A status of 7 was the job's, after its one restart. Bad input got none.")


def main() -> None:
    Path("text.txt").write_text(" ".join(f"{i} squared is {i * i}." for i in range(200)))
    with ThreadPoolExecutor() as pool:
        on_gpus = pool.submit(check_gpus)
        for check in [pool.submit(check_cpus), pool.submit(check_failures), on_gpus]:
            check.result()
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not any(path.name == "pwned" for path in files)
    for path in files:  # Slurm's own too
        assert not any(secret.encode() in path.read_bytes() for secret in on_gpus.result()), path


if __name__ == "__main__":
    main()
