"""Launching a job on the Slurm that slurm.sh has started, and looking into it."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ENDINGS = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"}


def run(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def moxie(*arguments: str) -> str:
    return run(os.environ["MOXIE_PLAIN"], *arguments)


def holds_in_time(probe: Callable[[], bool], pause: float) -> bool:
    deadline = time.monotonic() + 400
    while not probe():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


@dataclass
class Job:
    id: str
    file: Path  # of Slurm's output

    @property
    def output(self) -> str:
        return self.file.read_text() if self.file.exists() else ""

    def field(self, name: str) -> str:
        found = re.search(rf"\b{name}=(.*)", run("scontrol", "show", "job", self.id))
        assert found
        return found[1] if name == "JobName" else found[1].split()[0]

    def wait_for(self, pattern: str) -> str:
        """Gives the pattern's group."""
        holds_in_time(lambda: bool(re.search(f"{pattern}|the job ends", self.output, re.S)), 0.05)
        found = re.search(pattern, self.output, re.S)
        assert found, f"no {pattern} in:\n{self.output}"
        return found[found.lastindex or 0]

    def wait_for_step(self, attempt: int) -> None:
        self.wait_for(rf"slurm-{self.id}-{attempt} starts.*\nstep \d+/")

    def expect_end(self, state: str, status: int, restarts: int) -> None:
        holds_in_time(lambda: self.field("JobState") in ENDINGS, 0.5)
        seen = [self.field(name) for name in ("JobState", "ExitCode", "Restarts")]
        assert seen == [state, f"{status}:0", str(restarts)], f"{seen}\n{self.output}"

    def ranks(self) -> dict[int, dict[str, str]]:
        """Each one's variables, by its process."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                words = (folder / "cmdline").read_bytes().decode().split("\0")
                if words[1:2] == ["train"] and f"/slurm-{self.id}-" in words[2]:
                    entries = (folder / "environ").read_bytes().decode().split("\0")
                    found[int(folder.name)] = dict(e.split("=", 1) for e in entries if e)
        return found


def submit(*arguments: str) -> Job:
    answer = moxie("launch", "--target", "slurm", *arguments)
    found = re.match(r"Submitted batch job (\d+)\noutput  (.*)\nfolder  ", answer, re.S)
    assert found, answer
    return Job(found[1], Path(found[2]))


def submit_by_hand(script: str, *arguments: str) -> Job:
    moxie("launch", "--target", "slurm", *arguments, "--out", script)
    run("shellcheck", script)
    job = run("sbatch", "--parsable", script).strip()
    return Job(job, Path(f"slurm-{job}.out"))


def preempt(node: str) -> None:
    run("sbatch", "--partition=urgent", "--exclusive", f"--nodelist={node}", "--wrap=true")
