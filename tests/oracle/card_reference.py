"""Write transformers' FP32 logits for `moxie verify --reference`.

They are of the weights that the recipe starts from: its model.weights, or else its initial ones.
transformers is given GLM's latent epsilon, which it would otherwise fix at 1e-6.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import reference
import torch
import transformers
from reference import moxie
from safetensors.torch import save_file

STEP_THAT_CHANGES_NOTHING = (
    *("precision=fp32", "data.mock=true", "train.steps=1", "train.seq_len=16"),
    *("optimizer.lr=0", "optimizer.router_bias_rate=0"),
)


def earliest_topk(scores: torch.Tensor, k: int, dim: int = -1) -> Any:
    """torch.topk leaves the order of ties open, and few indexer heads give many scores of 0."""
    ranked = scores.sort(dim=dim, descending=True, stable=True)
    return torch.return_types.topk([part.narrow(dim, 0, k) for part in ranked])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="+", help="a recipe for one rank, and key=value settings")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as work:
        run, folder = Path(work, "run"), Path(work, "model")
        moxie("train", *arguments.recipe, *STEP_THAT_CHANGES_NOTHING, f"out={run}")
        moxie("export", run, folder, "--precision", "fp32")
        config = json.loads((folder / "config.json").read_text())
        shape = (2, 64 + config.get("index_topk", 128))  # so that sparse attention leaves keys out
        ids = torch.randint(config["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
        model = reference.load_export(folder)
        if config["model_type"] in ("glm_moe_dsa", "glm4_moe_lite") and "topk_method" in config:
            eps = config.get("latent_norm_eps", config["rms_norm_eps"])
            reference.use_latent_epsilon(model, eps)
        with torch.no_grad(), mock.patch.object(torch.Tensor, "topk", earliest_topk):
            logits = model(ids, use_cache=False).logits
    save_file({"input_ids": ids, "logits": logits.contiguous()}, arguments.out)
    print(f"transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
