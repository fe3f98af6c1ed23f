"""What the controllers, the DNS and the kubelet do with a JobSet, on the hosts of pods.sh."""

import os
import re
import shlex
import subprocess
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from manifests import Manifest, Object, wait_for

# The image is this machine's system, with its own /usr/local and /etc, and nothing else of it.
SYSTEM = ["usr", "bin", "lib", "lib64", "sys"]
DEVICES = ["null", "zero", "urandom"]
LOADER = ["ld.so.cache", "alternatives"]


@dataclass
class Cluster:
    program: Path  # the image's moxie
    secrets: dict[str, dict[str, str]] = field(default_factory=dict)
    bucket: Path = Path("bucket")
    forbidden: Path = Path("forbidden.log")  # what the bucket refused


def pod_metadata(manifest: Manifest, index: int, job_uid: str) -> dict[str, str]:
    """By the paths of the downward API."""
    return {
        "metadata.name": f"{host_name(manifest, index)}-{uuid.uuid4().hex[:5]}",
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
        "metadata.labels['batch.kubernetes.io/controller-uid']": job_uid,
        "metadata.labels['jobset.sigs.k8s.io/jobset-uid']": "the-job-set",
    }


def host_name(manifest: Manifest, index: int) -> str:
    job_set = manifest.find("JobSet")
    return f"{job_set['metadata']['name']}-{job_set['spec']['replicatedJobs'][0]['name']}-0-{index}"


def dns_records(manifest: Manifest) -> str:
    service, job_set = manifest.find("Service"), manifest.find("JobSet")
    domain = manifest.pod["spec"]["subdomain"]
    assert service["metadata"]["name"] == domain and service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == {
        "jobset.sigs.k8s.io/jobset-name": job_set["metadata"]["name"]
    }
    pods = range(manifest.job["spec"]["completions"])
    return "".join(f"10.0.0.{i + 1} {host_name(manifest, i)}.{domain}\n" for i in pods)


def expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def environment(container: Object, metadata: dict[str, str], cluster: Cluster) -> dict[str, str]:
    variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/root"}
    for source in container.get("envFrom", []):
        variables |= cluster.secrets[source["secretRef"]["name"]]
    for entry in container["env"]:
        source = entry.get("valueFrom", {})
        if "fieldRef" in source:
            variables[entry["name"]] = metadata[source["fieldRef"]["fieldPath"]]
        elif key := source.get("secretKeyRef"):
            if key["name"] in cluster.secrets or not key.get("optional"):
                variables[entry["name"]] = cluster.secrets[key["name"]][key["key"]]
        else:
            variables[entry["name"]] = expand(entry["value"], variables)
    return variables


class Pod:
    def __init__(self, manifest: Manifest, index: int, job_uid: str, cluster: Cluster) -> None:
        (container,) = manifest.pod["spec"]["containers"]
        metadata = pod_metadata(manifest, index, job_uid)
        self.name = metadata["metadata.name"]
        self.folder = Path("pods", self.name).absolute()
        self.root = self.folder / "root"
        self.steps: list[list[str]] = []
        self.sidecar: subprocess.Popen[bytes] | None = None
        self.unpack_image(cluster.program, dns_records(manifest))
        volumes = {v["name"]: v for v in manifest.pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            self.bind(self.provide(volumes[mount["name"]], manifest, cluster), mount["mountPath"])

        variables = environment(container, metadata, cluster)
        command = [expand(word, variables) for word in container["command"]]
        self.steps += [
            ["mount", "-t", "proc", "none", f"{self.root}/proc"],
            ["hostname", f"host{index}"],
            ["exec", "chroot", str(self.root), "env", "-i"],
        ]
        self.steps[-1] += [f"{name}={value}" for name, value in variables.items()] + command
        namespaces = f"ip netns exec host{index} unshare --mount --uts --pid --fork --kill-child"
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*namespaces.split(), "sh", "-ec", "\n".join(map(shlex.join, self.steps))],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def bind(self, source: Path, path: str) -> None:
        target = Path(f"{self.root}{path}")
        make = ["mkdir", "-p"] if source.is_dir() else ["install", "-D", "/dev/null"]
        self.steps += [[*make, str(target)], ["mount", "--rbind", str(source), str(target)]]

    def unpack_image(self, program: Path, hosts: str) -> None:
        for name in "etc", "proc", "tmp":
            (self.root / name).mkdir(parents=True)
        (self.root / "etc/hosts").write_text(hosts)
        (self.root / "etc/nsswitch.conf").write_text("hosts: files\n")
        paths = SYSTEM + [f"dev/{name}" for name in DEVICES] + [f"etc/{name}" for name in LOADER]
        for path in filter(Path.exists, (Path("/", path) for path in paths)):
            self.bind(path, str(path))
        self.steps.append(["mount", "-t", "tmpfs", "none", f"{self.root}/usr/local"])
        self.bind(program.absolute(), "/usr/local/bin/moxie")
        if Path("gib").exists():
            self.bind(Path("gib").absolute(), "/usr/local/gib")

    def provide(self, volume: Object, manifest: Manifest, cluster: Cluster) -> Path:
        folder: Path = self.folder / volume["name"]
        folder.mkdir()
        if "configMap" in volume:
            config_map = manifest.find("ConfigMap")
            assert config_map["metadata"]["name"] == volume["configMap"]["name"]
            for name, text in config_map["data"].items():
                (folder / name).write_text(text)
        elif "csi" in volume:
            mock = ["./bucket_mount", cluster.bucket, folder, "--log", cluster.forbidden]
            self.sidecar = subprocess.Popen(list(map(str, mock)))
            wait_for("the bucket's mount", folder.is_mount)
        else:
            assert "emptyDir" in volume or "hostPath" in volume, volume
        return folder

    @property
    def first_process(self) -> int:
        (first,) = children(self.process.pid)
        return first

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text()

    def wait(self) -> int:
        status = self.process.wait()
        if self.sidecar:
            self.sidecar.terminate()
            self.sidecar.wait()
        return status


def children(parent: int) -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            if f"\nPPid:\t{parent}\n" in Path("/proc", name, "status").read_text():
                found.append(int(name))
        except OSError:  # it has ended
            pass
    return found


def start_attempt(manifest: Manifest, cluster: Cluster, job_uid: str) -> list[Pod]:
    return [Pod(manifest, i, job_uid, cluster) for i in range(manifest.job["spec"]["completions"])]
