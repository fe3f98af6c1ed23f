"""Measure the memory and time of importing and exporting a large checkpoint."""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import BUILD, describe_exit, print_heading, print_row, wait_for

LIMIT = 10**9  # bytes that a process may use beyond its weights and optimizer moments
HIDDEN, WIDTH, HEADS, EXPERTS, VOCABULARY = 2048, 512, 8, 32, 32768
CONFIG = {
    "model_type": "deepseek_v3",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "first_k_dense_replace": 0,
    "num_attention_heads": HEADS,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": EXPERTS,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}
ENDS = {
    "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
    "model.norm.weight": (HIDDEN,),
    "lm_head.weight": (VOCABULARY, HIDDEN),
}
ONE_STEP = ("data.mock=true", "train.steps=1", "train.seq_len=8", "train.global_batch=1")

Shapes = dict[str, tuple[int, ...]]


def layer_shapes(layer: int) -> Shapes:
    shapes: Shapes = {
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "self_attn.q_proj.weight": (HEADS * 192, HIDDEN),
        "self_attn.kv_a_proj_with_mqa.weight": (576, HIDDEN),
        "self_attn.kv_a_layernorm.weight": (512,),
        "self_attn.kv_b_proj.weight": (HEADS * 256, 512),
        "self_attn.o_proj.weight": (HIDDEN, HEADS * 128),
        "mlp.gate.weight": (EXPERTS, HIDDEN),
        "mlp.gate.e_score_correction_bias": (EXPERTS,),
    }
    for mlp in ("shared_experts", *(f"experts.{e}" for e in range(EXPERTS))):
        shapes[f"mlp.{mlp}.gate_proj.weight"] = (WIDTH, HIDDEN)
        shapes[f"mlp.{mlp}.up_proj.weight"] = (WIDTH, HIDDEN)
        shapes[f"mlp.{mlp}.down_proj.weight"] = (HIDDEN, WIDTH)
    return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}


def bytes_of(shapes: Shapes) -> int:
    return sum(2 * math.prod(shape) for shape in shapes.values())


def write_shard(path: Path, shapes: Shapes) -> None:
    """Write a safetensors file of random BF16 values with magnitudes from 1/128 to 1/32."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    block = bytearray(random.Random(path.name).randbytes(2_000_006))
    block[1::2] = block[1::2].translate(bytes([0x3C, 0xBC] * 128))
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, end, len(block)):
            file.write(block[: end - done])


def write_model(folder: Path, layers: int) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    files: dict[str, str] = {}
    for number, shapes in enumerate((ENDS, *map(layer_shapes, range(layers)))):
        write_shard(folder / f"{number}.safetensors", shapes)
        files |= dict.fromkeys(shapes, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def measure(folder: Path, job: str, read: Path, owned: int, *arguments: str) -> bool:
    """Run a command, print its table row, and return whether its memory stayed within LIMIT."""
    size = sum(file.stat().st_size for file in (folder / read).rglob("*.safetensors"))
    start = time.monotonic()
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen([BUILD / "moxie", *arguments], cwd=folder, stderr=log)
    resident = wait_for(process).ru_maxrss * 1024
    if process.returncode:
        sys.exit(f"Moxie {describe_exit(process.returncode)}:\n{(folder / 'log').read_text()}")
    sizes = (f"{amount / 1e9:.2f} GB" for amount in (size, owned))
    seconds = time.monotonic() - start
    print_row([job, *sizes, f"{(resident - owned) / 1e6:.0f} MB", f"{seconds:.1f} s"])
    return resident - owned < LIMIT


def run_jobs(folder: Path, layers: int) -> Iterator[bool]:
    def export(job: str, source: str, dest: str, *options: str) -> bool:
        return measure(folder, job, Path(source), 0, "export", source, dest, *options)

    def train(job: str, out: str, owned: int, *settings: str) -> bool:
        arguments = ("train", "model.weights=model", *ONE_STEP, *settings, f"out={out}")
        return measure(folder, job, Path("model"), owned, *arguments)

    def size(count: int) -> int:
        return bytes_of(ENDS) + count * bytes_of(layer_shapes(0))

    yield export("Convert BF16 to FP8", "model", "fp8", "--precision=fp8")
    yield export("Convert FP8 to BF16", "fp8", "out", "--precision=bf16")
    shutil.rmtree(folder / "fp8")
    shutil.rmtree(folder / "out")
    lora = ("lora.rank=4", "lora.targets=attention")
    yield train("Import, a LoRA step and its save", "lora", size(layers), *lora)
    yield export("Export that run, merged", "lora", "out")
    shutil.rmtree(folder / "lora")
    shutil.rmtree(folder / "out")
    # Each weight has two moments, so a third of the layers gives a checkpoint of the same size.
    third = max(1, layers // 3)
    cut = (f"model.num_hidden_layers={third}", "optimizer.state=lean")
    yield train("Import a third, a full step and its save", "full", 3 * size(third), *cut)
    yield export("Export that run", "full", "out")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="the checkpoint's size")
    parser.add_argument("--folder", help="where to work; it needs 3 times that")
    options = parser.parse_args()
    wanted = options.gigabytes * 1e9 - bytes_of(ENDS)
    layers = max(1, math.ceil(wanted / bytes_of(layer_shapes(0))))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write_model(Path(folder) / "model", layers)
        print_heading("Job", "Source", "Weights and moments held", "Peak memory beyond", "Time")
        return int(not all(list(run_jobs(Path(folder), layers))))


if __name__ == "__main__":
    sys.exit(main())
