"""Compare Moxie with transformers on a released model's real weights, in FP32.

It compares the logits, the loss and every gradient on a batch of text, and then the greedy text.

Over a real vocabulary, the rounding of PyTorch's FP32 cross-entropy alone changes some gradients by
more than the tolerance. The script prints that comparison too, but passes or fails on a second one,
in which the same FP32 model has its cross-entropy computed in FP64.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import reference
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

TOLERANCE = 1e-4
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a small village by the sea,",
]


def text_batch(tokenizer, length):
    """Two sequences. The second packs two documents, and has no loss on its first third."""
    ids = torch.tensor(tokenizer(TEXT.read_text()).input_ids[: 2 * length]).view(2, length)
    positions, labels = torch.arange(length).repeat(2, 1), ids.clone()
    positions[1, length // 2 :] -= length // 2
    labels[1, : length // 3] = -100
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


def fp64_cross_entropy(logits, labels, **_):
    logits, labels = logits[:, :-1].flatten(0, 1).double(), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, labels).float()


def largest_error(title, ours, expected):
    assert ours.keys() == expected.keys(), ours.keys() ^ expected.keys()
    errors = {name: reference.relative_error(ours[name], expected[name]) for name in expected}
    grads = [errors[name] for name in errors if name.startswith("grad.")]
    print(
        f"{title}: loss {expected['loss']:.6f}; relative errors: logits {errors['logits']:.1e}, "
        f"loss {errors['loss']:.1e}, {len(grads)} gradients {statistics.median(grads):.1e} "
        f"(median) and {max(grads):.1e} (worst)"
    )
    return float(torch.tensor(list(errors.values())).max())


def probes_agree(weights, model, batch):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(batch, folder / "batch.safetensors")
        files = ["--batch", folder / "batch.safetensors", "--out", folder / "out.safetensors"]
        reference.moxie("probe", f"model.weights={weights}", "precision=fp32", *files)
        ours = load_file(folder / "out.safetensors")
        print(f"Moxie: loss {ours['loss']:.6f}")
        largest_error("transformers", ours, reference.probe(model, batch))
        model.loss_function = fp64_cross_entropy
        title = "transformers with its cross-entropy in FP64"
        return largest_error(title, ours, reference.probe(model, batch)) <= TOLERANCE


def texts_agree(weights, model, tokenizer, prompt, tokens):
    options = ["--prompt", prompt, "--max-tokens", tokens, "--no-model-defaults", "--json"]
    ours = json.loads(reference.moxie("generate", weights, "precision=fp32", *options))
    inputs = tokenizer(prompt, return_tensors="pt")
    theirs = model.generate(
        **inputs, max_new_tokens=tokens, do_sample=False, repetition_penalty=1.0
    )
    ids = theirs[0, inputs.input_ids.shape[1] :].tolist()
    same = ours["ids"] == ids and ours["text"] == tokenizer.decode(ids, skip_special_tokens=True)
    print(f"{len(ids)} greedy tokens {'agree' if same else 'DIFFER'}: {prompt + ours['text']!r}")
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=256, help="tokens in each of two sequences")
    parser.add_argument("--max-tokens", type=int, default=48, help="tokens to generate")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    weights = arguments.model
    if not Path(weights).is_dir():
        weights = snapshot_download(weights, allow_patterns=["*.json", "*.jinja", "model*"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    model = reference.load_model(weights, torch.float32)
    results = [probes_agree(weights, model, text_batch(tokenizer, arguments.length))]
    results += [
        texts_agree(weights, model.eval(), tokenizer, prompt, arguments.max_tokens)
        for prompt in PROMPTS
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
