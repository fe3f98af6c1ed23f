"""Time how quickly Moxie refuses files that exceed its input limits, in 1 GiB of address space."""

import argparse
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import SMALL_RUN, measure, print_heading, print_row

MEBIBYTE = 1 << 20
Case = tuple[str, str, bytes, list[str]]  # description, file name, content, `moxie` arguments


def objects(size: int) -> bytes:
    """Return about `size` bytes of empty objects, the JSON that takes the most memory to parse."""
    return b'{"model_type": "deepseek_v3", "a": [' + b"{}," * (size // 3 - 20) + b"{}]}"


def cases() -> Iterator[Case]:
    load = ["recipes", "./input", "--resolved"]
    lists = b"".join(b"k%d: [%s]\n" % (i, b"*a," * 4000) for i in range(80))
    yield (
        "a recipe whose aliases make 1.3 GB",
        "input",
        b"a: &a " + b"x" * 4096 + b"\n" + lists,
        load,
    )
    yield "a recipe nested a million deep", "input", b"a: " + b"[" * 1000000, load
    keys = b"".join(b'"k%d": 0,' % i for i in range(300000))
    config = ["plan", "model.config=./input"]
    yield (
        "a config of 300,000 keys",
        "input",
        b'{"model_type": "deepseek_v3",' + keys + b'"":0}',
        config,
    )
    yield "a config of 5 million objects", "input", objects(16 * MEBIBYTE), config
    weights = ["train", *SMALL_RUN, "model.weights=."]
    header = objects(99000000)
    yield (
        "a safetensors header of 33 million",
        "model.safetensors",
        struct.pack("<Q", len(header)) + header,
        weights,
    )
    yield (
        "a header that claims 2^60 bytes",
        "model.safetensors",
        struct.pack("<Q", 1 << 60) + b"{}",
        weights,
    )
    yield "an index of 44 million", "model.safetensors.index.json", objects(128 * MEBIBYTE), weights
    tokenize = ["tokenize", "--tokenizer", "."]
    yield "a tokenizer of 44 million", "tokenizer.json", objects(128 * MEBIBYTE), tokenize
    yield "a token of 75 MB", "tiktoken.model", b"AAAA" * 25000000 + b" 0\n", tokenize
    data = ["data", "data.path=input.jsonl", "data.cache=cache", "train.threads=1"]
    yield "a line of JSON Lines with 11 million", "input.jsonl", objects(32 * MEBIBYTE), data
    layout = ["plan", "parallel.pp=2", "parallel.layout=E(t|)*999999999999L", "--hardware", "h100"]
    yield "a layout of 10^12 stages", "input", b"", layout
    yield (
        "a card nested a million deep",
        "card.yaml",
        b"a: " + b"[" * 1000000,
        ["verify", "refresh", "."],
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_heading("Input", "Refused in", "Peak resident", "With")
    slowest = 0.0
    for name, file, content, command in cases():
        with tempfile.TemporaryDirectory() as work:
            Path(work, file).write_bytes(content)
            cost = measure(command, Path(work), status=2, prefix=["prlimit", f"--as={1 << 30}"])
        slowest = max(slowest, cost.seconds)
        reason = cost.output.splitlines()[-1].split(": ")[-1]
        print_row([name, f"{cost.seconds:.2f} s", f"{cost.megabytes:.0f} MB", reason[:70]])
    if slowest > 1:
        sys.exit("A refusal took over a second.")


if __name__ == "__main__":
    main()
