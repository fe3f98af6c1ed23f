"""Time `moxie tokenize` against the tokenizers library, and on words of increasing length."""

import argparse
import json
import os
import random
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import BUILD, print_heading, print_row

MEGABYTE = 1_000_000
DOCUMENT = 4096  # characters per text in the library's input; batch encoding is its fastest mode
REPEATS = 3


def least_seconds(action: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return min(seconds() for _ in range(REPEATS))


def moxie_seconds(tokenizer: Path, text: str) -> float:
    """Return the whole command's time, including loading the tokenizer and printing the ids."""
    command = [str(BUILD / "moxie"), "tokenize", "--tokenizer", str(tokenizer)]
    with tempfile.TemporaryFile() as file:
        file.write(text.encode())

        def run() -> None:
            file.seek(0)
            subprocess.run(command, stdin=file, stdout=subprocess.DEVNULL, check=True)

        return least_seconds(run)


def check_ids(tokenizer: Path, library: Any, text: str) -> None:
    command = [str(BUILD / "moxie"), "tokenize", "--tokenizer", str(tokenizer)]
    ours = json.loads(subprocess.check_output(command, input=text.encode()))
    if ours != library.encode(text, add_special_tokens=False).ids:
        sys.exit("Moxie's ids are not the library's, so its times do not count")


def python_code(size: int) -> str:
    """Return `size` bytes of code from Python's standard library, with no file repeated."""
    parts: list[bytes] = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if size > 0 and "site-packages" not in path.parts:
            parts.append(path.read_bytes()[:size])
            size -= len(parts[-1])
    return b"".join(parts).decode(errors="ignore")


def chinese(library: Any, size: int) -> str:
    """Return about `size` bytes of sentences made of random Chinese words from the vocabulary."""
    texts = library.decode_batch([[i] for i in range(library.get_vocab_size())])
    words = [text for text in texts if text and all("\u4e00" <= c <= "\u9fff" for c in text)]
    draw = random.Random(0)
    clauses = ("".join(draw.choices(words, k=8)) + "\u3002" for _ in range(size // 24))
    return "".join(clauses)[: size // 3]


def compare(tokenizer: Path, library: Any, texts: dict[str, str], loading: float) -> None:
    print_heading(
        "Text",
        "MB",
        "Moxie, MB/s",
        "With its loading",
        "The library, MB/s",
        "Ratio of the last two",
    )
    for name, text in texts.items():
        check_ids(tokenizer, library, text[:200_000])
        batch = [text[i : i + DOCUMENT] for i in range(0, len(text), DOCUMENT)]
        theirs = least_seconds(partial(library.encode_batch_fast, batch, add_special_tokens=False))
        whole = moxie_seconds(tokenizer, text)
        size = len(text.encode()) / MEGABYTE
        # A short text's encoding time is too small to separate from the noise in the loading time.
        ours = whole - loading if whole > 1.2 * loading else None
        cells = [f"{size / s:.1f}" if s else "-" for s in (ours, whole, theirs)]
        print_row([name, f"{size:.1f}", *cells, f"{theirs / whole:.1f}"])


def long_words(tokenizer: Path, library: Any, total: int, loading: float) -> None:
    """Time `total` bytes of text, split by digits into unbroken words of each size."""
    draw = random.Random(0)
    kinds = {
        "Random letters": "".join(draw.choices(string.ascii_lowercase, k=total)),
        "One letter": "a" * total,
        "Chinese": chinese(library, total * 2).replace("\u3002", "")[: total // 3],
        "Only spaces": " " * total,
    }
    sizes = (1_000, 10_000, 100_000, MEGABYTE)
    print_heading("Seconds a megabyte, in runs of", *(f"{size:,} bytes" for size in sizes))
    for name, text in kinds.items():
        cells = []
        for size in sizes:
            step = size // len(text[0].encode())
            runs = "1".join(text[i : i + step] for i in range(0, len(text), step))
            cells.append(f"{(moxie_seconds(tokenizer, runs) - loading) * MEGABYTE / total:.3f}")
        print_row([name, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json; by default GPT-2's")
    parser.add_argument("--text", action="append", type=Path, default=[], help="one more text")
    parser.add_argument("--megabytes", type=int, default=8, help="of each of the usual texts")
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        import tokenizers
        from huggingface_hub import hf_hub_download
    except ImportError:
        sys.exit("This Python cannot import tokenizers; name one that can, with PYTHON=")
    path = options.tokenizer or Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    load = partial(tokenizers.Tokenizer.from_file, str(path))
    library, loading, size = load(), moxie_seconds(path, ""), options.megabytes * MEGABYTE
    print(f"{path}, on one core, with tokenizers {tokenizers.__version__}.")
    print(f"Loading takes Moxie {loading:.2f} s, and the library {least_seconds(load):.2f} s.")
    texts = {file.name: file.read_bytes().decode() for file in options.text}
    texts |= {"Python code": python_code(size), "Chinese": chinese(library, size)}
    compare(path, library, texts, loading)
    long_words(path, library, size, loading)


if __name__ == "__main__":
    main()
