"""Check that Moxie reads a folder as transformers does: models and adapters that transformers and
PEFT saved, and configs in which one key overrides another."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import make_fixtures
import reference
import torch
from reference import moxie
from safetensors.torch import load_file, save_file

TOLERANCE = 1e-5

MODELS: dict[str, dict[str, Any]] = {"glm_moe_dsa": make_fixtures.GLM} | {
    name: config | {"model_type": name}
    for name, config in make_fixtures.FAMILY.items()
    if name not in make_fixtures.SAME_ARCHITECTURE
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
EDITS: dict[str, dict[str, Any]] = {
    "unread keys": {"unsloth_fixed": True, "Hidden_Size": 3, "weights": "x", "top_k": {"a": 1}},
    "rope_scaling over rope_parameters": {"rope_scaling": YARN | {"type": "yarn"}},
    "rope_scaling with rope_theta": {"rope_scaling": YARN | {"type": "yarn"}, "rope_theta": 50},
    "an empty rope_scaling, and rope_theta": {"rope_scaling": {}, "rope_theta": 50},
    "rope_type over type": {"rope_scaling": YARN | {"rope_type": "default", "type": "yarn"}},
    "the top level's original context": {
        "rope_scaling": YARN | {"type": "yarn", "beta_fast": None},
        "original_max_position_embeddings": 900,
    },
    "transformers_weights": {"transformers_weights": "other.safetensors"},
}
MLP = ["gate_proj", "up_proj", "down_proj"]
ADAPTERS: dict[str, dict[str, Any]] = {
    "all-linear": {"target_modules": "all-linear"},
    "gate and up": {"target_modules": MLP[:2], "use_rslora": True},
    "down": {"target_modules": MLP[2:], "alpha_pattern": {"experts.down_proj": 9}},
    "parameters": {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]},
    "a pattern": {"target_modules": r".*\.1\..*(kv_b|o)_proj", "rank_pattern": {"o_proj": 5}},
    "one layer": {"target_modules": ["o_proj"], "layers_to_transform": 1},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "whole modules": {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "norm", "gate"]},
}


def compare(label: str, folder: Path) -> bool:
    """Moxie's logits from `folder`, and transformers' from Moxie's export, against its own."""
    batch, out, export = (Path(f"{folder} {part}") for part in ("batch", "out", "export"))
    ids = torch.randint(43, (2, 23), generator=torch.Generator().manual_seed(0))
    save_file({"input_ids": ids}, batch)
    settings = (f"model.weights={folder}", "precision=fp32", "train.threads=1", "loss.mtp=0")
    moxie("probe", *settings, "--batch", batch, "--out", out)
    moxie("export", folder, export, "--precision", "fp32")
    with torch.no_grad():
        expected = reference.load_model(folder, torch.float32).eval()(ids).logits
        exported = reference.relative_error(reference.load_export(export)(ids).logits, expected)
    imported = reference.relative_error(load_file(out)["logits"], expected)
    print(f"{label}: logits off by {imported:.1e}, and its export's by {exported:.1e}")
    return bool(max(imported, exported) <= TOLERANCE)


def check_model(name: str, root: Path) -> Iterator[bool]:
    saved, other = root / "saved", root / "other"
    reference.build_model(MODELS[name], seed=1).save_pretrained(saved)
    reference.build_model(MODELS[name], seed=2).save_pretrained(other)
    yield compare(name, saved)
    for label, keys in EDITS.items():
        folder = shutil.copytree(saved, root / label)
        shutil.copy(other / "model.safetensors", folder / "other.safetensors")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | keys))
        yield compare(f"{name}, {label}", folder)
    for label, settings in ADAPTERS.items():
        folder = shutil.copytree(saved, root / label)
        reference.save_adapter(saved, folder, seed=3, **settings)
        yield compare(f"{name}, an adapter on {label}", folder)


if __name__ == "__main__":
    sys.exit(reference.check_models(MODELS, check_model))
