"""Check that Moxie reads a folder as transformers does: models and adapters that transformers and
PEFT saved, and configs in which one key overrides another. Arguments name the model types."""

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
from transformers import AutoConfig, AutoModelForImageTextToText

TOLERANCE = 1e-5
IDS = torch.randint(41, (2, 23), generator=torch.Generator().manual_seed(0))

MODELS: dict[str, dict[str, Any]] = {"glm_moe_dsa": make_fixtures.GLM} | {
    name: config | {"model_type": name}
    for name, config in make_fixtures.FAMILY.items()
    if name not in make_fixtures.SAME_ARCHITECTURE
}
# An edit that replaces rope_parameters changes the rotary fraction, and both widths must be even.
MODELS["glm4_moe"]["head_dim"] = 20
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


def moxie_logits(weights: Path, *settings: str) -> torch.Tensor:
    batch, out = Path(f"{weights} batch"), Path(f"{weights} out")
    save_file({"input_ids": IDS}, batch)
    out.unlink(missing_ok=True)
    words = (f"model.weights={weights}", "precision=fp32", "train.threads=1", "loss.mtp=0")
    moxie("probe", *words, *settings, "--batch", batch, "--out", out)
    return load_file(out)["logits"]


def compare(label: str, folder: Path, *settings: str, model: Any = None) -> bool:
    """Moxie's logits from `folder`, and transformers' from Moxie's export, against its own."""
    export = Path(f"{folder} export")
    moxie("export", folder, export, *settings, "--precision", "fp32")
    with torch.no_grad():
        model = model or reference.load_model(folder, torch.float32)
        expected = model.eval()(input_ids=IDS).logits
        exported = reference.relative_error(reference.load_export(export)(IDS).logits, expected)
    imported = reference.relative_error(moxie_logits(folder, *settings), expected)
    print(f"{label}: logits off by {imported:.1e}, and its export's by {exported:.1e}")
    return bool(max(imported, exported) <= TOLERANCE)


def stored_forms(tensors: dict[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
    name, inv_freq = "model.embed_tokens.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"
    forms = {
        "F16": {key: tensor.half() for key, tensor in tensors.items()},
        "a stale inv_freq": tensors | {inv_freq: torch.rand(3)},
    }
    if "lm_head.weight" in tensors:
        return forms
    equal = tensors | {"lm_head.weight": tensors[name].clone()}
    return forms | {
        "an equal head": equal,
        "another head": tensors | {"lm_head.weight": torch.randn_like(tensors[name])},
        "only the head": {key: tensor for key, tensor in equal.items() if key != name},
    }


def check_stored_forms(name: str, root: Path) -> Iterator[bool]:
    saved = root / "saved"
    for label, tensors in stored_forms(load_file(saved / "model.safetensors")).items():
        folder = shutil.copytree(saved, root / label)
        save_file(tensors, folder / "model.safetensors")
        yield compare(f"{name}, {label}", folder)
    model = reference.load_model(saved, torch.float32)
    model.save_pretrained(root / "fused", save_original_format=False)
    yield compare(f"{name}, as transformers 5 holds it", root / "fused")

    # transformers adds noise with 3e-5 times the rows' standard deviation to their mean.
    model.resize_token_embeddings(50)
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        mean = table.data[:43].mean(0)
        assert (table.data[43:] - mean).abs().max() < 1e-3 * table.data.std()
        table.data[43:] = mean
    grown = shutil.copytree(saved, root / "grown")
    yield compare(f"{name}, a grown vocabulary", grown, "model.vocab_size=50", model=model)


def check_wrapper(root: Path) -> Iterator[bool]:
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "kimi_k25",
        text_config=MODELS["deepseek_v3"],
        vision_config=vision | {"num_attention_heads": 2},
        tie_word_embeddings=False,
    )
    model = AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    for original in (True, False):
        folder = root / f"wrapper {original}"
        model.save_pretrained(folder, save_original_format=original)
        yield compare(f"kimi_k25, save_original_format={original}", folder, model=model)


def check_model(name: str, root: Path) -> Iterator[bool]:
    if name == "kimi_k25":
        yield from check_wrapper(root)
        return
    saved, other = root / "saved", root / "other"
    reference.build_model(MODELS[name], seed=1).save_pretrained(saved)
    reference.build_model(MODELS[name], seed=2).save_pretrained(other)
    yield compare(name, saved)
    yield from check_stored_forms(name, root)
    for label, keys in EDITS.items():
        folder = shutil.copytree(saved, root / label)
        shutil.copy(other / "model.safetensors", folder / "other.safetensors")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | keys))
        yield compare(f"{name}, {label}", folder)
    has_experts = any("experts" in key for key in load_file(saved / "model.safetensors"))
    for label, settings in ADAPTERS.items():
        if "target_parameters" in settings and not has_experts:
            continue
        folder = shutil.copytree(saved, root / label)
        reference.save_adapter(saved, folder, seed=3, **settings)
        yield compare(f"{name}, an adapter on {label}", folder)


if __name__ == "__main__":
    sys.exit(reference.check_models(sys.argv[1:] or [*MODELS, "kimi_k25"], check_model))
