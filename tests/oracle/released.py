"""Compare Moxie with transformers on a released model's real weights, in FP32.

It compares the logits, the loss and every gradient on a batch of text, and then the greedy text.
"""

import argparse
import json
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


def probes_agree(weights, model, batch):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(batch, folder / "batch.safetensors")
        files = ["--batch", folder / "batch.safetensors", "--out", folder / "out.safetensors"]
        reference.moxie("probe", f"model.weights={weights}", "precision=fp32", *files)
        ours, expected = load_file(folder / "out.safetensors"), reference.probe(model, batch)
        assert ours.keys() == expected.keys(), ours.keys() ^ expected.keys()
        errors = {name: reference.relative_error(ours[name], expected[name]) for name in expected}
        print(f"loss {ours['loss']:.6f} (transformers {expected['loss']:.6f})")
    grads = [name for name in errors if name.startswith("grad.")]
    worst = max(grads, key=errors.get)
    print(f"relative errors: logits {errors['logits']:.1e}, loss {errors['loss']:.1e}")
    print(f"the worst of {len(grads)} gradients is {worst}, at {errors[worst]:.1e}")
    return all(error <= TOLERANCE for error in errors.values())


def texts_agree(weights, model, tokenizer, prompt, tokens):
    options = ["--prompt", prompt, "--max-tokens", tokens, "--no-model-defaults", "--json"]
    ours = json.loads(reference.moxie("generate", weights, "precision=fp32", *options))
    inputs = tokenizer(prompt, return_tensors="pt")
    theirs = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, repetition_penalty=1.0)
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
