"""transformers as the oracle: build a model, run it, and name its tensors as they are on disk."""

import copy
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

MOXIE = Path(__file__).resolve().parents[2] / "build" / "moxie"


def moxie(*arguments):
    """Run Moxie and return its output. A failure ends the script."""
    command = [str(part) for part in (MOXIE, *arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(command)}\n{result.stderr}")
    return result.stdout


def check_models(names, check):
    """Run `check(name, folder)` for each, and return the exit status for what they yield."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    results = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results += check(name, Path(folder))
    print(f"{sum(results)} of {len(results)} agree")
    return int(not all(results))


def build_model(config, seed):
    """A model in which nothing hides behind a neutral value, and every weight is exact in BF16."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**copy.deepcopy(config))
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.1)
        elif tensor.ndim == 1:
            tensor.normal_(1, 0.2)
        else:
            tensor.normal_(0, 1 if "embed" in name else 0.8 * tensor.shape[-1] ** -0.5)
        tensor.copy_(tensor.bfloat16())
    return model.train()


def load_export(folder):
    """For inference in FP32, having checked that only MTP's tensors are left unused."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    mtp = f"model.layers.{model.config.num_hidden_layers}."
    assert not report["missing_keys"], report
    assert all(name.startswith(mtp) for name in report["unexpected_keys"]), report
    return model.eval()


def use_latent_epsilon(model, eps):
    """transformers fixes it at 1e-6."""
    for name, module in model.named_modules():
        if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.variance_epsilon = eps
    return model


def load_model(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    ).train()


def on_disk(tensors):
    """Split the experts that transformers fuses in memory."""
    result = {}
    for name, tensor in tensors.items():
        stem, _, last = name.rpartition(".")
        if last not in ("gate_up_proj", "down_proj"):
            result[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                result[f"{stem}.{expert}.{part}.weight"] = rows
    return {name: t.detach().float().clone() for name, t in result.items() if t.numel()}


def in_one_row(inputs):
    """The sparse models take packed documents as one row with their bounds, not by positions."""
    row = {name: tensor.reshape(1, -1) for name, tensor in inputs.items()}
    positions = row["position_ids"][0]
    bounds = torch.cat([(positions == 0).nonzero().flatten(), torch.tensor([len(positions)])])
    return row | {"cu_seq_lens_q": bounds.int()}


def save_adapter(base, folder, seed, **settings):
    """A PEFT adapter for the model in `base`, in which everything that it trains has moved."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings)
    model = peft.get_peft_model(load_model(base, torch.float32), config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def probe(model, batch):
    """What `moxie probe` should write for this batch."""
    labels = batch.get("labels", batch["input_ids"]).clone()
    positions = batch.get("position_ids")
    if positions is not None:
        labels[positions == 0] = -100
    model.zero_grad()
    inputs = {"input_ids": batch["input_ids"], "position_ids": positions, "labels": labels}
    if positions is not None and hasattr(model.config, "index_topk"):
        inputs = in_one_row(inputs)
    out = model(**inputs, use_cache=False)
    out.loss.backward()
    grads = on_disk({n: p.grad for n, p in model.named_parameters() if p.grad is not None})
    loss = out.loss.detach()
    logits = out.logits.detach().float().view(*labels.shape, -1)
    result = {"logits": logits, "loss": loss, "lm_loss": loss.clone()}
    result |= {f"{part}_loss": torch.zeros(()) for part in ("mtp", "indexer", "balance")}
    return result | {f"grad.{name}": grad for name, grad in grads.items()}


def relative_error(value, expected):
    return float((value - expected).norm() / expected.norm().clamp_min(1e-30))


def rounding_errors(low, exact):
    """How far a low-precision probe is from an exact one: its logits, and its mean gradient."""
    grads = [relative_error(low[n], exact[n]) for n in exact if n.startswith("grad.")]
    return relative_error(low["logits"], exact["logits"]), sum(grads) / len(grads)


def random_batch(vocabulary, sequences, length, packed):
    """Random tokens; if packed, also documents of uneven length and an uneven label mask."""
    ids = torch.randint(vocabulary, (sequences, length))
    if not packed:
        return {"input_ids": ids}
    positions = torch.arange(length).repeat(sequences, 1)
    for row in positions:
        for start in sorted(torch.randint(1, length, (2,)).tolist()):
            row[start:] = torch.arange(length - start)
    ignored = torch.rand(sequences, length) < torch.rand(sequences, 1) * 0.7
    return {"input_ids": ids, "labels": ids.masked_fill(ignored, -100), "position_ids": positions}
