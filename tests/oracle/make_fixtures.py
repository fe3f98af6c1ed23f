"""Write tests/fixtures/ from transformers and PyTorch, so that the tests need neither."""

import math
import shutil
from pathlib import Path

import reference
import torch
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
SEQUENCES, LENGTH = 4, 23

# No width is round. Many indexer heads make exact ties, which torch.topk orders freely, rare.
GLM = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 43,
    "hidden_size": 26,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "intermediate_size": 35,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 13,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 6,
    "v_head_dim": 7,
    "index_n_heads": 19,
    "index_head_dim": 9,
    "index_topk": 7,
    "indexer_types": ["full", "shared", "full", "shared"],
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 9,
}
GROUPED = GLM | {
    "num_hidden_layers": 2,
    "indexer_types": ["full", "full"],
    "mlp_layer_types": ["sparse", "dense"],
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.5,
    "pad_token_id": 3,
}


def write_probe(name, config, packed, shard_size):
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    reference.build_model(config, seed=1).bfloat16().save_pretrained(
        folder, max_shard_size=shard_size
    )
    (folder / "generation_config.json").unlink()
    model = reference.load_model(folder, torch.float32)
    batch = reference.random_batch(config["vocab_size"], SEQUENCES, LENGTH, packed)
    save_file(batch, folder / "batch.safetensors")
    save_file(reference.probe(model, batch), folder / "expected.safetensors")


def write_bf16_errors(name):
    """A large batch: the error comes mostly from rare flips of routing and selection."""
    folder = FIXTURES / name
    exact, low = (reference.load_model(folder, t) for t in (torch.float32, torch.bfloat16))
    batch = reference.random_batch(exact.config.vocab_size, 256, LENGTH, packed=False)
    errors = reference.rounding_errors(reference.probe(low, batch), reference.probe(exact, batch))
    save_file({"input_ids": batch["input_ids"].int()}, folder / "bf16_batch.safetensors")
    save_file({"errors": torch.tensor(errors)}, folder / "bf16_errors.safetensors")


def count_routed_tokens(model):
    """Each router with the tally, kept current by a hook, of the experts that it last chose."""
    loads = {}

    def record(router, _, output):
        loads[router] = torch.bincount(output[2].flatten(), minlength=router.num_experts)

    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.register_forward_hook(record)
    return loads


def write_trajectory(name, steps=20, warmup=4, peak=1e-2):
    """AdamW with clipping, a cosine schedule and the router bias update."""
    model = reference.load_model(FIXTURES / name, torch.float32)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.1), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    loads = count_routed_tokens(model)
    ids = torch.randint(model.config.vocab_size, (steps, SEQUENCES, LENGTH))
    losses, norms = [], []
    for step, batch in enumerate(ids, start=1):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        for group in groups:
            group["lr"] = peak * (step / warmup if step <= warmup else 0.1 + 0.9 * cosine)
        losses.append(reference.probe(model, {"input_ids": batch})["loss"])
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        for router, load in loads.items():
            router.e_score_correction_bias += 1e-3 * torch.sign(load.double().mean() - load)
    result = {"losses": torch.stack(losses), "grad_norms": torch.stack(norms)}
    save_file({"input_ids": ids.flatten(0, 1).int()}, FIXTURES / name / "steps_batch.safetensors")
    save_file(
        result | reference.on_disk(model.state_dict()),
        FIXTURES / name / "steps_expected.safetensors",
    )


if __name__ == "__main__":
    write_probe("glm", GLM, packed=False, shard_size="1GB")
    write_bf16_errors("glm")
    write_trajectory("glm")
    write_probe("glm_grouped", GROUPED, packed=True, shard_size="20KB")
