"""Check that Moxie decodes quantized checkpoints to the bits that compressed-tensors and ModelOpt
decode them to. Each library quantizes and packs the weights itself."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import make_fixtures
import reference
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from reference import moxie
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
# Returns the tensors that are stored for a weight, and the weight that the library decodes.
Quantizer = Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]

MODEL = make_fixtures.GLM | {"hidden_size": 96, "moe_intermediate_size": 64}
GROUPS = {"group_size": 32}
# A preset of compressed-tensors, changes to its weights' arguments, and the format.
SCHEMES: dict[str, tuple[str, dict[str, Any], str]] = {
    "FP8 by tensor": ("FP8", {}, "float-quantized"),
    "FP8 by channel": ("FP8_DYNAMIC", {}, "float-quantized"),
    "FP8 by block": ("FP8_BLOCK", {"block_structure": [40, 32]}, "float-quantized"),
    "INT8": ("W8A8", {}, "int-quantized"),
    "INT8 with zero points": ("W8A8", {"symmetric": False}, "int-quantized"),
    "packed INT8": ("W8A16", GROUPS, "pack-quantized"),
    "packed INT8 with zero points": ("W8A16", GROUPS | {"symmetric": False}, "pack-quantized"),
    "INT4": ("W4A16", GROUPS, "pack-quantized"),
    "INT4 with zero points": ("W4A16_ASYM", GROUPS, "pack-quantized"),
    "NVFP4": ("NVFP4A16", {}, "nvfp4-pack-quantized"),
    "MXFP4": ("MXFP4A16", {}, "mxfp4-pack-quantized"),
    "MXFP8": ("MXFP8", {}, "mxfp8-quantized"),
}


def blocks_of(weight: torch.Tensor, args: Any) -> torch.Tensor:
    """The weight as [rows of scales, columns of scales, values that share a scale]."""
    rows, cols = weight.shape
    height, width = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size if (args.group_size or 0) > 0 else cols,
    )
    padded = torch.nn.functional.pad(weight, (0, -cols % width, 0, -rows % height))
    return padded.unfold(0, height, height).unfold(1, width, width).flatten(2)


def compressed_tensors_quantizer(label: str) -> tuple[Quantizer, dict[str, Any]]:
    preset, changes, form = SCHEMES[label]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(form)

    def quantize(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        blocks, state = blocks_of(weight, args), {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(
            blocks.amin(2), blocks.amax(2), args, state.get("weight_global_scale")
        )
        if args.strategy == "tensor":
            scale, zero = scale.flatten(), zero.flatten()
        stored = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return stored, compressor.decompress(stored, scheme)["weight"]

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed"
    )
    return quantize, config.model_dump(mode="json")


def modelopt_nvfp4(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    # Importing ModelOpt needs torch.jit.script, which the newest PyTorch no longer has.
    torch.jit.script = lambda function: function
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scale, scale_2 = NVFP4QTensor.quantize(weight, 16)
    decoded = codes.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    stored = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2}
    return stored | {"input_scale": torch.ones(())}, decoded


def block_fp8_with_e8m0(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    scale = (weight.float().abs().max() / 448).log2().ceil().exp2().reshape(1, 1)
    stored = {
        "weight": (weight / scale).to(torch.float8_e4m3fn),
        "weight_scale_inv": scale.to(torch.float8_e8m0fnu),
    }
    return stored, stored["weight"].float() * stored["weight_scale_inv"].float()


def check_format(label: str, root: Path) -> Iterator[bool]:
    quantize: Quantizer
    if label in SCHEMES:
        quantize, config = compressed_tensors_quantizer(label)
    elif label == "E8M0 scales":
        quantize, config = block_fp8_with_e8m0, {"quant_method": "fp8", "scale_fmt": "ue8m0"}
    else:
        quantize, config = modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    folder = root / "model"
    reference.build_model(MODEL, seed=1).bfloat16().save_pretrained(folder)
    stored, expected = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        parts = {"weight": weight}
        if ".experts." in name or name.endswith(("q_a_proj.weight", "kv_a_proj_with_mqa.weight")):
            parts, expected[name] = quantize(weight)
        stem = name.removesuffix("weight")
        stored |= {stem + k: v for k, v in parts.items()} if stem != name else {name: weight}
    save_file({k: v.contiguous() for k, v in stored.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))

    settings = "data.mock=true train.seq_len=8 train.steps=1 train.threads=1 lora.rank=2"
    moxie("train", f"model.weights={folder}", *settings.split(), f"out={root}/run")
    moxie("export", folder, root / "direct", "--precision", "bf16")
    moxie("export", root / "run", root / "base", "--precision", "bf16", "--adapters", "none")
    for export in ("direct", "base"):
        found = load_file(root / export / "model.safetensors")
        same = sum(torch.equal(found[name], w.bfloat16()) for name, w in expected.items())
        print(f"{label}, {export} export: {same} of {len(expected)} matrices have the same bits")
        yield same == len(expected) > 0


if __name__ == "__main__":
    sys.exit(reference.check_models([*SCHEMES, "ModelOpt's NVFP4", "E8M0 scales"], check_format))
