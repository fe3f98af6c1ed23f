"""Check that Moxie reads the folders that PEFT saves as PEFT reads them, trains on from them, and
exports adapters that PEFT reads. Arguments name the model types to check."""

import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import reference
import torch
from folder_parity import IDS, MODELS, TOLERANCE, moxie_logits
from reference import moxie

QKVO = ["q_proj", "k_proj", "v_proj", "o_proj"]
WHOLE = {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
EMBEDDING = {"target_modules": ["o_proj", "embed_tokens"]}
TOKENS = {"target_modules": ["o_proj"], "trainable_token_indices": [7, 2]}
BY_MODULE = {"embed_tokens": [5, 44], "lm_head": [45]}
TIE = {"ensure_weight_tying": True}
# Each case has PEFT's settings, the vocabulary size, and whether Moxie continues the adapter.
CASES: dict[str, tuple[dict[str, Any], int, bool]] = {
    "attention": ({"target_modules": QKVO}, 43, True),
    "rsLoRA": ({"target_modules": ["o_proj"], "use_rslora": True}, 43, True),
    "biases": ({"target_modules": QKVO, "bias": "all"}, 43, True),
    "one layer": ({"target_modules": ["o_proj"], "layers_to_transform": 1}, 43, False),
    "added tokens": ({"target_modules": ["o_proj"]}, 50, True),
    "fewer tokens": ({"target_modules": ["o_proj"]}, 41, True),
    "added tokens, trained whole": (WHOLE, 50, True),
    "added tokens, trained whole and tied": (WHOLE | TIE, 50, True),
    "only the head trained whole": (WHOLE | {"modules_to_save": ["lm_head"]}, 43, True),
    "added tokens, with LoRA": ({"target_modules": ["embed_tokens", "lm_head"]}, 50, False),
    "trainable tokens": (TOKENS, 43, True),
    "added trainable tokens": (TOKENS | {"trainable_token_indices": [49, 2, 43]}, 50, True),
    "other tokens in the head": (TOKENS | {"trainable_token_indices": BY_MODULE}, 50, True),
    "LoRA on the embedding": (EMBEDDING, 43, False),
    "LoRA on the tied embedding": (EMBEDDING | TIE, 43, False),
}
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
MOE_CASES: dict[str, tuple[dict[str, Any], int, bool]] = {
    "fused experts": ({"target_modules": ["o_proj"], "target_parameters": FUSED}, 43, True),
    "experts trained whole": (WHOLE | {"modules_to_save": ["experts"]}, 43, True),
}
TRAINING = "data.mock=true train.seq_len=8 train.steps=2 train.threads=1 precision=fp32 loss.mtp=0"


def load_base(folder: Path, vocab_size: int) -> Any:
    model = reference.load_model(folder, torch.float32)
    model.resize_token_embeddings(vocab_size)
    return model


def peft_logits(base: Path, adapter: Path, vocab_size: int) -> torch.Tensor:
    with torch.no_grad():
        model = peft.PeftModel.from_pretrained(load_base(base, vocab_size), adapter)
        logits: torch.Tensor = model.eval()(IDS).logits
    return logits


def check_case(base: Path, root: Path, case: tuple[dict[str, Any], int, bool]) -> dict[str, float]:
    settings, vocab_size, continues = case
    adapter, still, tuned = root / "adapter", root / "still", root / "tuned"
    model = peft.get_peft_model(
        load_base(base, vocab_size), peft.LoraConfig(r=3, lora_alpha=5, **settings)
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(adapter)
    expected = peft_logits(base, adapter, vocab_size)

    words = [f"model.weights={adapter}", *TRAINING.split()]
    moxie("train", *words, "optimizer.lr=0", f"out={still}")
    moxie("train", *words, "optimizer.lr=0.03", f"out={tuned}")
    moxie("export", adapter, root / "merged", "--precision", "fp32")
    moxie("export", tuned, root / "next", "--adapters", "peft")
    config = json.loads((root / "next" / "adapter_config.json").read_text())
    assert ("lora_alpha" in config and config["lora_alpha"] != 6) == continues, config
    if not config["base_model_name_or_path"]:
        base = root / "frozen"
        moxie("export", tuned, base, "--adapters", "none", "--precision", "fp32")
    with torch.no_grad():
        merged = reference.load_export(root / "merged")(IDS).logits
    pairs = {
        "read": (moxie_logits(adapter), expected),
        "merged": (merged, expected),
        "as a run": (moxie_logits(still), expected),
        "trained on": (moxie_logits(tuned), peft_logits(base, root / "next", vocab_size)),
    }
    return {name: reference.relative_error(*pair) for name, pair in pairs.items()}


def check_model(name: str, root: Path) -> Iterator[bool]:
    model = reference.build_model(MODELS[name], seed=1)
    model.save_pretrained(root / "base")
    has_experts = any("experts" in key for key in model.state_dict())
    for label, case in (CASES | (MOE_CASES if has_experts else {})).items():
        errors = check_case(root / "base", root / label, case)
        print(f"{name}, {label}:", ", ".join(f"{k} {v:.1e}" for k, v in errors.items()))
        yield max(errors.values()) <= TOLERANCE


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(reference.check_models(sys.argv[1:] or MODELS, check_model))
