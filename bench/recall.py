"""Measure how many of dense attention's top keys a trained run's indexers select.

This loads the run's last checkpoint into transformers, and evaluates it on the end of the text,
which training must have held out.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

SEQUENCES = 32


def load_run(run: Path) -> tuple[Any, int]:
    recipe = yaml.safe_load((run / "recipe.yaml").read_text())
    config = {k: v for k, v in recipe["model"].items() if k not in ("config", "weights")}
    config["num_key_value_heads"] = config["num_attention_heads"]
    state = load_file(max(run.glob("checkpoints/step-*/rank-00000.safetensors")))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        weights = {k: t.float() for k, t in state.items() if k.startswith(("model.", "lm_head."))}
        save_file(weights, folder / "model.safetensors")
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
    return model, recipe["train"]["seq_len"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    model, length = load_run(args.run)
    top_k = model.config.index_topk
    ids = torch.tensor(list(args.text.read_bytes()[-SEQUENCES * length :])).view(SEQUENCES, length)

    selections, attentions = [], []

    def attend_to_all(_module: Any, _inputs: Any, selection: Any) -> Any:
        selections.append(selection.long())
        return torch.arange(length).expand(SEQUENCES, length, length)

    for layer in model.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.register_forward_hook(attend_to_all)
            layer.self_attn.register_forward_hook(lambda _m, _i, out: attentions.append(out[1]))
    with torch.no_grad():
        model(ids, use_cache=False)

    recalls = []
    for selection, attention in zip(selections, attentions, strict=True):
        chosen = torch.zeros(SEQUENCES, length, length).scatter(2, selection, 1)
        wanted = attention.mean(1).topk(top_k).indices
        recalls.append(float(chosen.gather(2, wanted)[:, top_k:].mean()))
    chance = sum(top_k / visible for visible in range(top_k + 1, length + 1)) / (length - top_k)
    print(f"recall of the top {top_k} keys: {sum(recalls) / len(recalls):.3f}; chance {chance:.3f}")


if __name__ == "__main__":
    main()
