"""What the checks of the GKE target share: launching, and reading the manifest."""

import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml

Object = dict[str, Any]
T = TypeVar("T")

SMALL_MODEL = """tiny model.hidden_size=32 model.intermediate_size=40 model.moe_intermediate_size=12
    model.q_lora_rank=16 model.kv_lora_rank=12 model.num_attention_heads=2 model.index_topk=10
    model.num_hidden_layers=2 model.first_k_dense_replace=1 model.initializer_range=0.15
    train.seq_len=16 precision=fp32""".split()

# To YAML, to a shell, to Kubernetes' own expansion and to a page, each part means something.
HOSTILE = "a 'b' \"c\" $(touch pwned) `touch pwned` $(POD_NAME) $$ ${HOME} \\ #: {x}, <script>é"


@dataclass
class Manifest:
    text: str
    warnings: str

    @property
    def objects(self) -> list[Object]:
        return list(yaml.safe_load_all(self.text))

    def find(self, kind: str) -> Object:
        (found,) = (o for o in self.objects if o["kind"] == kind)
        return found

    @property
    def job(self) -> Object:
        (replicated,) = self.find("JobSet")["spec"]["replicatedJobs"]
        template: Object = replicated["template"]
        return template

    @property
    def pod(self) -> Object:
        template: Object = self.job["spec"]["template"]
        return template


def moxie(*arguments: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([os.environ["MOXIE_PLAIN"], *arguments], capture_output=True, text=True)
    assert done.returncode == status, f"{arguments} gave {done.returncode}:\n{done.stderr}"
    return done


def launch_arguments(name: str, hardware: str, devices: int) -> list[str]:
    flags = f"--target gke --image example.test/moxie:1 --hardware {hardware} --devices {devices}"
    return ["launch", *flags.split(), "--name", name]


def print_manifest(name: str, hardware: str, devices: int, *recipe: str) -> Manifest:
    done = moxie(*launch_arguments(name, hardware, devices), *recipe, "--dry-run")
    return Manifest(done.stdout, done.stderr)


def wait_for(what: str, probe: Callable[[], T | None], seconds: float = 400) -> T:
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return result
