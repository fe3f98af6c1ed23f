"""Compare how Moxie and transformers read a folder's tokenizer files and generation config.

Each variant of a small model is read by both, as it is and after `moxie export`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
GENERATION, LISTED = "generation_config.json", "added_tokens_decoder"
EXTRA, ADDITIONAL = "extra_special_tokens", "additional_special_tokens"
TEXT = "the <a> token<b><c> <d><e>sends <a><b>each <|endoftext|>"
PROMPT, NEW_TOKENS = "the router", 12

# For each file, the keys to put into it; or None to remove it.
Variant = dict[str, dict[str, Any] | None]


def tokenizer_variants(size: int) -> list[Variant]:
    def listed(*texts: str, **flags: bool) -> dict[str, Any]:
        return {str(size + i): {"content": text, **flags} for i, text in enumerate(texts)}

    typed = {"__type": "AddedToken", "content": "<c>", "normalized": False}
    return [
        {},
        {CONFIG: {"pad_token": "<a>", "bos_token": typed, "eos_token": "<b>"}},
        {CONFIG: {"eos_token": "<a>"}, MAP: {"eos_token": {"content": "<b>"}}},
        {CONFIG: {LISTED: {}}, MAP: {"eos_token": "<b>"}, ADDED: {"<a>": size}},
        {CONFIG: {LISTED: dict(reversed(listed("<b>", "<a>").items())), "pad_token": "<c>"}},
        {CONFIG: {LISTED: listed("<a><b>") | {str(size + 1): {"content": "<b>", "special": True}}}},
        {ADDED: {"<b>": size + 1, "<a>": size, "<c>": size - 1}, MAP: {"pad_token": "<d>"}},
        {CONFIG: {ADDITIONAL: ["<a>"]}, MAP: {ADDITIONAL: ["<b>"]}},
        {CONFIG: {EXTRA: {}}, MAP: {ADDITIONAL: ["<b>", "<a>"]}},
        {CONFIG: {EXTRA: ["<a>"], ADDITIONAL: ["<b>"]}, MAP: {EXTRA: ["<c>"]}},
        {CONFIG: {EXTRA: {"image_token": "<a>"}, "video_token": "<b>", ADDITIONAL: ["<c>"]}},
        {CONFIG: {"sep_token": "the", "tokenizer_class": "LlamaTokenizerFast"}},
    ]


def generation_variants(greedy: list[int]) -> list[Variant]:
    early, late = {"eos_token_id": greedy[0]}, {"eos_token_id": [greedy[-1]]}
    return [
        {GENERATION: early},
        {GENERATION: late, "config.json": early},
        {GENERATION: None, "config.json": early},
        {GENERATION: {"repetition_penalty": 5.0}},
        {GENERATION: None, "config.json": {"repetition_penalty": 5.0}},
        {GENERATION: {"temperature": 50.0, "top_p": 0.9}},
        {GENERATION: {"do_sample": True, "temperature": 50.0, "top_k": 1}},
        {GENERATION: {"do_sample": True, "min_p": 1.0}},
    ]


class Moxie:
    def __init__(self, program: Path) -> None:
        self.program = program

    def __call__(self, *words: object, text: str = "") -> str:
        command = [str(self.program), *map(str, words)]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{command}: {done.stderr}")
        return done.stdout

    def generate(self, folder: Path) -> list[int]:
        options = "--prompt", PROMPT, "--max-tokens", NEW_TOKENS, "--json"
        return list(json.loads(self("generate", folder, "precision=fp32", *options))["ids"])

    def versions(self, model: Path, variant: Variant) -> Iterator[Path]:
        """The variant, and then its export."""
        with tempfile.TemporaryDirectory() as scratch:
            folder, exported = Path(scratch, "variant"), Path(scratch, "export")
            shutil.copytree(model, folder)
            for name, keys in variant.items():
                file = folder / name
                before = json.loads(file.read_text()) if file.exists() else {}
                file.write_text(json.dumps(before | (keys or {})))
                if keys is None:
                    file.unlink()
            yield folder
            self("export", folder, exported)
            yield exported


def generate(folder: Path) -> list[int]:
    prompt = AutoTokenizer.from_pretrained(folder).encode(PROMPT, add_special_tokens=False)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)
    return list(ids[0, len(prompt) :].tolist())


def report(variant: Variant, results: list[list[int]]) -> bool:
    agree = all(result == results[0] for result in results)
    print(f"{json.dumps(variant)}: {'equal' if agree else results}", flush=True)
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moxie", type=Path, default=ROOT / "build" / "moxie")
    moxie = Moxie(parser.parse_args().moxie)
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        run, model = Path(scratch, "run"), Path(scratch, "model")
        data = ROOT / "tests" / "fixtures" / "data_v1"
        settings = f"data.path={data}/text.jsonl", f"data.tokenizer={data}", f"data.cache={scratch}"
        sizes = "model.vocab_size=320", "train.seq_len=16", "train.steps=1", "train.threads=1"
        moxie("train", "tiny", *settings, *sizes, "precision=fp32", f"out={run}")
        moxie("export", run, model)
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.save_pretrained(model)
        for variant in tokenizer_variants(len(tokenizer)):
            results = []
            for folder in moxie.versions(model, variant):
                theirs = AutoTokenizer.from_pretrained(folder)
                results.append(theirs.encode(TEXT, add_special_tokens=False))
                results.append(json.loads(moxie("tokenize", "--tokenizer", folder, text=TEXT)))
            outcomes.append(report(variant, results))
        for variant in generation_variants(generate(model)):
            results = []
            for folder in moxie.versions(model, variant):
                results += [generate(folder), moxie.generate(folder)]
            outcomes.append(report(variant, results))
    print(f"{sum(outcomes)} of {len(outcomes)} are equal")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
