#!/usr/bin/env python3
"""Read the compiled kernels: each is there for every GPU, none keeps anything in local memory, and
those that should use the tensor cores have their instructions.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GPUS = ("sm_90a", "sm_100a", "sm_103a")
# Kernels by their file and a part of their name.
ON_TENSOR_CORES = TENSOR_CORE_LIST
# A product, a fragment's load, and an asynchronous copy.
INSTRUCTIONS = ("HMMA.16816.F32.BF16", "LDSM", "LDGSTS")


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=folder, text=True)


def resources(cubin: Path) -> dict[str, dict[str, int]]:
    listing = output_of("cuobjdump", "--dump-resource-usage", cubin)
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", figures)}
        for name, figures in re.findall(r"Function (\S+):\s+(REG.*)", listing)
    }


def is_hot(kernel: str) -> bool:
    return any(name in kernel for name in ON_TENSOR_CORES)


def faults_of(cubin: Path, kernels: dict[str, dict[str, int]]) -> list[str]:
    faults = [f"{name} spills" for name, use in kernels.items() if use["STACK"] or use["LOCAL"]]
    if any(map(is_hot, kernels)):
        parts = re.split(
            r"^\.text\.(\S+):$", output_of("nvdisasm", "-c", "-ndf", cubin), flags=re.M
        )
        code = dict(zip(parts[1::2], parts[2::2], strict=True))
        for name in filter(is_hot, kernels):
            faults += [f"{name} has no {i}" for i in INSTRUCTIONS if i not in code[name]]
    return [f"{cubin.name}: {fault}" for fault in faults]


def main() -> None:
    library = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        output_of("cuobjdump", "--extract-elf", "all", library, folder=Path(folder))
        cubins = sorted(Path(folder).glob("*.cubin"))
        used = list(pool.map(resources, cubins))
        faults = [fault for found in pool.map(faults_of, cubins, used) for fault in found]
    names: dict[str, set[str]] = defaultdict(set)
    for cubin, kernels in zip(cubins, used, strict=True):
        names[cubin.stem.rpartition(".")[2]] |= kernels.keys()
    everywhere = set().union(*names.values())
    faults += [f"not all kernels are built for {gpu}" for gpu in GPUS if names[gpu] != everywhere]
    faults += [f"no kernel is {n}" for n in ON_TENSOR_CORES if not any(n in k for k in everywhere)]
    if faults:
        sys.exit("\n".join(faults))
    hot = sum(map(is_hot, everywhere))
    print(
        f"{len(everywhere)} kernels for {', '.join(GPUS)}: none spills, and the {hot} that should use tensor cores do."
    )


if __name__ == "__main__":
    main()
