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
PRODUCT = ("HMMA.16816.F32.BF16",)
PIPELINED = (*PRODUCT, "LDSM", "LDGSTS")  # with ldmatrix and cp.async

# The instructions that each kernel of that name must have.
ON_TENSOR_CORES = {
    "apply_experts": PIPELINED,
    "sum_expert_gradients": PIPELINED,
    "attend": PIPELINED,
    "find_query_gradients": PIPELINED,
    "find_key_gradients": PIPELINED,
    "find_products": PIPELINED,
    "find_dqueries": PIPELINED,
    "find_key_rows": PIPELINED,
    "rank_in_tiles": PIPELINED,
    "go_back_by_query": PIPELINED,
    "go_back_by_key": PIPELINED,
    "sum_heads_in_tiles": PRODUCT,
}


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=folder, text=True)


def resources(cubin: Path) -> dict[str, dict[str, int]]:
    listing = output_of("cuobjdump", "--dump-resource-usage", cubin)
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", figures)}
        for name, figures in re.findall(r"Function (\S+):\s+(REG.*)", listing)
    }


def hot_name(kernel: str) -> str | None:
    """A mangled name has each part's length before it."""
    return next((name for name in ON_TENSOR_CORES if f"{len(name)}{name}" in kernel), None)


def faults_of(cubin: Path, kernels: dict[str, dict[str, int]]) -> list[str]:
    faults = [f"{name} spills" for name, use in kernels.items() if use["STACK"] or use["LOCAL"]]
    if any(map(hot_name, kernels)):
        parts = re.split(
            r"^\.text\.(\S+):$", output_of("nvdisasm", "-c", "-ndf", cubin), flags=re.M
        )
        code = dict(zip(parts[1::2], parts[2::2], strict=True))
        for kernel in kernels:
            wanted = ON_TENSOR_CORES.get(hot_name(kernel) or "", ())
            faults += [f"{kernel} has no {i}" for i in wanted if i not in code[kernel]]
    return [f"{cubin.name}: {fault}" for fault in faults]


def aligned_barriers() -> list[str]:
    """Warps meet at named barriers from different places, which `bar.sync` does not allow. The
    assembled code does not show which form the PTX had, so this reads the sources.
    """
    sources = Path(__file__).resolve().parent.parent / "src/engine/backend/cuda/kernels"
    aligned = re.compile(r'"\s*(bar\.|barrier\.[\w.]*aligned)')
    return [
        f"{path.name} has an aligned barrier"
        for path in sorted(sources.rglob("*.cu*"))
        if aligned.search(path.read_text())
    ]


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
    hot = list(filter(None, map(hot_name, everywhere)))
    faults += [f"no kernel is called {name}" for name in ON_TENSOR_CORES if name not in hot]
    faults += aligned_barriers()
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(everywhere)} kernels for {', '.join(GPUS)}:", end=" ")
    print(f"none spills, and the {len(hot)} that should use the tensor cores do.")


if __name__ == "__main__":
    main()
