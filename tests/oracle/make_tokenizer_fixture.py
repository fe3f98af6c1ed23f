"""Rewrites tests/fixtures/tokenizers: a small vocabulary, and the libraries' ids for one text."""

import json
import random
from pathlib import Path

import tokenizer_cases as cases
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

OUT = Path(__file__).parents[1] / "fixtures" / "tokenizers"


def train(text: str) -> cases.Json:
    """With no pattern, so that tokens span the places where a pattern must cut."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1300, max_token_length=5, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    return json.loads(tokenizer.to_str())["model"]


def main() -> None:
    text = cases.mixture(random.Random(0), 700, ["<think><|user|>x", "<|user|>\n"])
    model = train(text)
    ranks = [cases.unspell(token) for token in sorted(model["vocab"], key=model["vocab"].get)]
    kimi = cases.write_ranks(OUT / "kimi", ranks)
    expected = {"kimi": {"ids": kimi.encode(text, allowed_special="all")}}
    for name, pre_tokenizer in cases.PRE_TOKENIZERS.items():
        file = cases.tokenizer_json(model, pre_tokenizer)
        ids = Tokenizer.from_str(json.dumps(file)).encode(text).ids
        expected[name] = {"pre_tokenizer": pre_tokenizer, "ids": ids}
    whole = cases.tokenizer_json(model, cases.byte_level())
    for name, value in {"tokenizer": whole, "expected": {"text": text, "cases": expected}}.items():
        compact = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        (OUT / f"{name}.json").write_text(compact + "\n")


if __name__ == "__main__":
    main()
