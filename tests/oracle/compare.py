"""Compare `moxie probe` with transformers on models of random shape, larger than the fixtures."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import reference
import torch
import transformers
from safetensors.torch import load_file, save_file


TYPES = ["glm_moe_dsa", "llama", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"]


def random_rope(draw):
    scaled = {"factor": float(draw(2, 16))}
    context = {"original_max_position_embeddings": draw(32, 256)}
    return {"rope_theta": 10.0 ** draw(2, 6)} | [
        {"rope_type": "default"},
        {"rope_type": "linear"} | scaled,
        {"rope_type": "yarn"} | scaled | context,
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | scaled | context,
    ][draw(0, 3)]


def random_gqa_config(model_type, draw):
    kv_heads, groups = draw(1, 4), draw(1, 3)
    heads = kv_heads * draw(1, 5)
    common = {
        "model_type": model_type,
        "vocab_size": draw(50, 900),
        "hidden_size": heads * draw(30 // heads + 1, 450 // heads),  # as transformers' Llama needs
        "num_hidden_layers": draw(2, 5),
        "intermediate_size": draw(10, 500),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 4 * draw(1, 32),
        "tie_word_embeddings": bool(draw(0, 1)),
        "pad_token_id": (None, draw(0, 49))[draw(0, 1)],
        "rope_parameters": random_rope(draw),
    }
    bias = {"attention_bias": bool(draw(0, 1))}
    moe = bias | {
        "num_experts_per_tok": draw(2, 3),
        "norm_topk_prob": bool(draw(0, 1)),
        "moe_intermediate_size": draw(5, 90),
    }
    by_type = {
        "llama": bias | {"mlp_bias": bool(draw(0, 1))},
        "qwen2": {},
        "qwen3": bias,
        "qwen3_moe": moe | {"num_experts": draw(4, 16), "decoder_sparse_step": draw(1, 2)},
        "glm4_moe": moe
        | {
            "n_routed_experts": groups * draw(3, 6),
            "n_group": groups,
            "topk_group": draw(1, groups),
        }
        | {"n_shared_experts": draw(1, 2), "first_k_dense_replace": draw(0, 1)}
        | {"use_qk_norm": bool(draw(0, 1)), "partial_rotary_factor": draw(1, 2) / 2},
    }
    return common | by_type[model_type]


def random_dsa_config(draw):
    layers, heads, rope = draw(2, 5), draw(1, 14), 2 * draw(1, 20)
    groups, group_size = draw(1, 3), draw(3, 6)
    return {
        "model_type": "glm_moe_dsa",
        "vocab_size": draw(50, 900),
        "hidden_size": draw(30, 450),
        "num_hidden_layers": layers,
        "first_k_dense_replace": draw(0, 1),
        "intermediate_size": draw(10, 500),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": draw(8, 100),
        "kv_lora_rank": draw(8, 100),
        "qk_nope_head_dim": draw(1, 50),
        "qk_rope_head_dim": rope,
        "v_head_dim": draw(1, 50),
        "index_n_heads": draw(24, 32),
        "index_head_dim": rope + draw(1, 20),
        "index_topk": draw(5, 50),
        "indexer_types": ["full"] + [("full", "shared")[draw(0, 1)] for _ in range(layers - 1)],
        "n_routed_experts": groups * group_size,
        "n_group": groups,
        "topk_group": draw(1, groups),
        "num_experts_per_tok": draw(2, 3),
        "n_shared_experts": draw(1, 2),
        "norm_topk_prob": bool(draw(0, 1)),
        "moe_intermediate_size": draw(5, 90),
    }


def moxie_probe(folder, precision):
    settings = [f"model.weights={folder}", f"precision={precision}", "train.threads=1"]
    settings += ["loss.indexer=0", "loss.mtp=0", "loss.balance=0"]
    files = ["--batch", folder / "batch.safetensors", "--out", folder / "out.safetensors"]
    reference.moxie("probe", *settings, *files)
    return {name: t.clone() for name, t in load_file(folder / "out.safetensors").items()}


def compare(model_type, seed, folder):
    """Print one model's errors. Return the worst in FP32, and BF16's over transformers' own."""
    if model_type == "glm_moe_dsa":
        draw = random.Random(seed).randint
        config = random_dsa_config(draw)
    else:
        draw = random.Random(f"{model_type} {seed}").randint
        config = random_gqa_config(model_type, draw)
    model = reference.build_model(config, seed)
    model.save_pretrained(folder)
    batch = reference.random_batch(config["vocab_size"], 3, draw(60, 200), packed=seed % 2)
    save_file(batch, folder / "batch.safetensors")

    expected, ours = reference.probe(model, batch), moxie_probe(folder, "fp32")
    assert ours.keys() == expected.keys(), ours.keys() ^ expected.keys()
    worst = max(reference.relative_error(ours[name], expected[name]) for name in expected)
    theirs_low = reference.probe(reference.load_model(folder, torch.bfloat16), batch)
    theirs = reference.rounding_errors(theirs_low, expected)
    low = reference.rounding_errors(moxie_probe(folder, "bf16"), expected)
    print(
        f"{model_type}, seed {seed}: FP32 {worst:.1e}; "
        f"BF16 logits {low[0]:.4f} (transformers {theirs[0]:.4f}), "
        f"gradients {low[1]:.4f} ({theirs[1]:.4f})"
    )
    return worst, low[0] / theirs[0], low[1] / theirs[1]


def agrees(model_type, models):
    results = []
    for seed in range(models):
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare(model_type, seed, Path(folder)))
    worst, logits, grads = torch.tensor(results).T
    logit_ratio, grad_ratio = logits.log().mean().exp(), grads.log().mean().exp()
    print(
        f"{model_type}: worst FP32 error {worst.max():.1e}; "
        "BF16 error over transformers', geometric mean: "
        f"logits {logit_ratio:.2f}, gradients {grad_ratio:.2f}"
    )
    return worst.max() <= 1e-4 and logit_ratio <= 1 and grad_ratio <= 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=20, help="models of each type")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    results = [agrees(model_type, arguments.models) for model_type in arguments.types]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
