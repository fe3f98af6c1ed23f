"""Train small models, export them, and compare transformers and PEFT with Moxie's own run."""

import argparse
import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reference
import torch
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel
from reference import moxie
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
PROMPTS = ("The run ", "A checkpoint is", "| `")
NEW_TOKENS = 24
TOLERANCE = 1e-5

# With many indexer heads no two keys score the same, which torch.topk would order its own way.
SHAPE = {
    "vocab_size": 256,
    "initializer_range": 0.1,  # large enough for greedy text to vary
    "hidden_size": 144,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "bos_token_id": "null",
    "eos_token_id": "null",
    "pad_token_id": "null",
}
EXPERTS = {"moe_intermediate_size": 24, "n_routed_experts": 6, "num_experts_per_tok": 2}
MLA = EXPERTS | {
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "latent_norm_eps": 1e-6,  # transformers' own; check_epsilon() has the default
}
LATENT = MLA | {"q_lora_rank": 32}
GQA = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 12}
SHORT_CONTEXT = {"rope_scaling.original_max_position_embeddings": 32}
GROUPS = {"n_group": 2, "topk_group": 1}
INDEXER = {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 14}
MODELS: dict[str, dict[str, Any]] = {
    "glm-5.2": LATENT | INDEXER | {"indexer_types": "[full,shared,full]"},
    "deepseek-v3.2": LATENT | INDEXER | GROUPS,
    "deepseek-v3": LATENT | GROUPS,
    "kimi-k2": LATENT,
    "glm-4.7-flash": LATENT,
    "deepseek-v2-lite": MLA,
    "glm-4.5": GQA | EXPERTS | GROUPS | {"first_k_dense_replace": 1, "head_dim": 16},
    "llama-3.2-1b": GQA | SHORT_CONTEXT | {"attention_bias": "true", "mlp_bias": "true"},
    "qwen2.5-7b": GQA | SHORT_CONTEXT | {"rope_scaling.type": "yarn", "rope_scaling.factor": 4},
    "qwen3-0.6b": GQA | {"rope_scaling.type": "linear", "rope_scaling.factor": 2},
    "qwen3-30b-a3b": GQA | EXPERTS | {"mlp_only_layers": "[1]"},
}
# Settings that transformers ignores for the type, and an export must make up for.
HALVES = {"rope_interleave": "false"}
OTHER_LAYOUTS: dict[str, dict[str, Any]] = {
    "glm-5.2": HALVES | {"indexer_rope_interleave": "false"},
    "deepseek-v3.2": HALVES | {"indexer_rope_interleave": "true"},
    "glm-4.7-flash": HALVES | {"first_k_dense_replace": 2},
}
EVERY_GROUP = "attention,mlp,experts"
OTHER_TARGETS = {
    "glm-5.2": ("attention", "mlp", "experts", "q_a_proj,o_proj,down_proj"),
    "qwen3-0.6b": ("q_proj,v_proj", "mlp"),
    "qwen3-30b-a3b": ("mlp", "experts"),
}


def train(run: Path, *settings: str) -> None:
    usual = ("precision=fp32", "train.steps=30", "train.seq_len=48", "train.global_batch=2")
    manual = ROOT / "docs" / "*" / "*.md"
    moxie("train", f"data.path={manual}", "train.threads=1", *usual, *settings, f"out={run}")


def same_text(theirs: str, ours: str) -> bool:
    """A character that is cut short gets one U+FFFD there, and one for each byte here."""
    return re.sub("\ufffd+", "\ufffd", theirs) == re.sub("\ufffd+", "\ufffd", ours)


def part_at_a_tie(model: Any, prompt: list[int], theirs: list[int], ours: list[int]) -> bool:
    """Whether two greedy texts first differ at two tokens whose logits are equal up to rounding."""
    at = next((i for i, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), None)
    if at is None:
        return False
    logits = model(torch.tensor([prompt + theirs[:at]])).logits[0, -1]
    return bool(torch.isclose(logits[theirs[at]], logits[ours[at]], rtol=1e-6, atol=0))


def compare(label: str, model: Any, folder: Path, source: Path, *settings: str) -> bool:
    """Compare `model` and the tokenizer in `folder` with Moxie's own use of `source`."""
    batch, out = folder.parent / "batch.safetensors", folder.parent / "out.safetensors"
    ids = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0))
    save_file({"input_ids": ids}, batch)
    common = (f"model.weights={source}", "precision=fp32", "train.threads=1", *settings)
    out.unlink(missing_ok=True)
    moxie("probe", *common, "loss.mtp=0", "--batch", batch, "--out", out)
    with torch.no_grad():
        error = reference.relative_error(model(ids).logits, load_file(out)["logits"])

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    same = 0
    for prompt in PROMPTS:
        options = ("--prompt", prompt, "--max-tokens", NEW_TOKENS, "--json")
        ours = json.loads(moxie("generate", *common, *options))
        start = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(input_ids=start, max_new_tokens=NEW_TOKENS, do_sample=False)
        theirs = new[0, start.shape[1] :].tolist()
        if theirs == ours["ids"]:
            same += same_text(tokenizer.decode(theirs), ours["text"])
        elif part_at_a_tie(model, start[0].tolist(), theirs, ours["ids"]):
            print(f"{label}: the texts for {prompt!r} are the same up to a tie")
            same += 1
    print(f"{label}: logits off by {error:.1e}; {same} of {len(PROMPTS)} greedy texts the same")
    return error <= TOLERANCE and same == len(PROMPTS)


def check_adapters(name: str, folder: Path, targets: str) -> Iterator[bool]:
    run, adapter, merged = (folder / f"{part} {targets}" for part in ("run", "adapter", "merged"))
    lora = ("lora.rank=3", "lora.alpha=5", f"lora.targets=[{targets}]")
    train(run, f"model.weights={folder / 'model'}", "optimizer.lr=0.01", "train.steps=8", *lora)
    moxie("export", run, adapter, "--adapters", "peft")
    adapted = PeftModel.from_pretrained(reference.load_export(folder / "model"), adapter)
    yield compare(f"{name}, PEFT on {targets}", adapted, adapter, run, *lora)
    if targets == EVERY_GROUP:
        found = AutoPeftModelForCausalLM.from_pretrained(adapter, experts_implementation="eager")
        yield compare(f"{name}, PEFT finding its base", found, adapter, run, *lora)
        both = shutil.copytree(folder / "model", folder / "both")
        shutil.copytree(adapter, both, dirs_exist_ok=True)
        yield compare(f"{name}, adapter beside the weights", adapted, both, both)
        moxie("export", run, merged)
        yield compare(f"{name}, merged", reference.load_export(merged), merged, run, *lora)


def check_fp8(name: str, folder: Path) -> bool:
    """torch must give the same codes, and transformers widens them as it loads."""
    fp8, plain = folder / "fp8", folder / "plain"
    moxie("export", folder / "run", fp8, "--precision", "fp8")
    moxie("export", folder / "run", plain)
    stored = load_file(fp8 / "model.safetensors")
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in stored.values())
    for key, exact in load_file(plain / "model.safetensors").items():
        if stored[key].dtype == torch.float8_e4m3fn:
            scales = stored[f"{key}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
            codes = (exact / scales[: exact.shape[0], : exact.shape[1]]).to(torch.float8_e4m3fn)
            assert torch.equal(codes.float(), stored[key].float()), key
    return compare(f"{name}, FP8", reference.load_export(fp8), fp8, fp8)


def check_other_layout(name: str, folder: Path, shape: list[str]) -> Iterator[bool]:
    run, model, tuned, adapter, base = (
        folder / f"other {part}" for part in ("run", "model", "tuned", "adapter", "base")
    )
    layout = (f"model.{key}={value}" for key, value in OTHER_LAYOUTS.get(name, HALVES).items())
    train(run, f"model.config={name}", "optimizer.lr=0.003", *shape, *layout)
    moxie("export", run, model)
    yield compare(f"{name}, other layouts of RoPE", reference.load_export(model), model, run)
    train(tuned, f"model.weights={run}", "optimizer.lr=0.01", "train.steps=8", "lora.rank=3")
    moxie("export", tuned, adapter, "--adapters", "peft")
    moxie("export", tuned, base, "--adapters", "none")
    adapted = PeftModel.from_pretrained(reference.load_export(base), adapter)
    yield compare(f"{name}, PEFT on those", adapted, adapter, tuned)


def check_epsilon(name: str, folder: Path, shape: list[str]) -> bool:
    """GLM's default, which transformers computes only once its norms are given it."""
    run, model = folder / "default run", folder / "default model"
    small = "model.initializer_range=0.02"  # for latents on which the epsilon has an effect
    shape = [key for key in shape if "latent_norm_eps" not in key]
    train(run, f"model.config={name}", "optimizer.lr=0.003", *shape, small)
    moxie("export", run, model)
    theirs = reference.load_export(model)
    reference.use_latent_epsilon(theirs, theirs.config.rms_norm_eps)
    return compare(f"{name}, given rms_norm_eps for its latents", theirs, model, run)


def check_model(name: str, folder: Path) -> Iterator[bool]:
    run, model, cut = folder / "run", folder / "model", folder / "cut"
    shape = [f"model.{key}={value}" for key, value in (SHAPE | MODELS[name]).items()]
    train(run, f"model.config={name}", "optimizer.lr=0.003", *shape)
    moxie("export", run, model, "--shard-size", "300KB")
    yield compare(name, reference.load_export(model), model, run)
    cuts = ["model.num_hidden_layers=2"]
    if "n_routed_experts" in MODELS[name]:
        cuts.append("model.n_routed_experts=4")
    moxie("export", model, cut, *cuts)
    yield compare(f"{name}, cut", reference.load_export(cut), cut, run, *cuts)
    yield check_fp8(name, folder)
    bf16 = folder / "bf16"
    moxie("export", run, bf16, "--precision", "bf16")
    yield compare(f"{name}, BF16", reference.load_export(bf16), bf16, bf16)
    if "kv_lora_rank" in MODELS[name]:
        yield from check_other_layout(name, folder, shape)
        if name.startswith("glm"):
            yield check_epsilon(name, folder, shape)
    for targets in (EVERY_GROUP, *OTHER_TARGETS.get(name, ())):
        yield from check_adapters(name, folder, targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    return int(reference.check_models(parser.parse_args().models, check_model))


if __name__ == "__main__":
    sys.exit(main())
