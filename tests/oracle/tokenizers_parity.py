"""Compare `moxie tokenize` with the tokenizers, transformers and tiktoken libraries, id for id."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tokenizer_cases as cases
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
SURROGATES = range(0xD800, 0xE000)
PROBES = "aA1. "


@dataclass(frozen=True)
class Subject:
    name: str
    path: Path
    encode: Callable[[str], list[int]]
    is_lossless: bool = True


def from_file(name: str, path: Path) -> Subject:
    library = Tokenizer.from_file(str(path))

    def encode(text: str) -> list[int]:
        return library.encode_batch_fast([text], add_special_tokens=False)[0].ids

    probe = "a\x04e\u0301"  # a prefix space, a missing byte or NFC would change it
    return Subject(name, path, encode, library.decode(encode(probe)) == probe)


def from_transformers(name: str, source: Path, folder: Path) -> Subject:
    """The file's folder, as transformers saves it again."""
    AutoTokenizer.from_pretrained(source.parent).save_pretrained(folder)
    library = AutoTokenizer.from_pretrained(folder, model_max_length=sys.maxsize)
    return Subject(name, folder, lambda text: library.encode(text, add_special_tokens=False))


def from_json(
    name: str, path: Path, model: cases.Json, pre_tokenizer: cases.Json, **more: cases.Json
) -> Subject:
    path.write_text(json.dumps(cases.tokenizer_json(model, pre_tokenizer) | more))
    return from_file(name, path)


def from_ranks(name: str, folder: Path, tokens: Sequence[bytes]) -> Subject:
    library = cases.write_ranks(folder, tokens)
    return Subject(name, folder, lambda text: library.encode(text, allowed_special="all"))


def real_vocabularies(files: dict[str, Path], folder: Path) -> Iterator[Subject]:
    """The files as they are, and the last as transformers saves it and under others' rules."""
    for name, path in files.items():
        yield from_file(name, path)
    yield from_transformers("saved by transformers", path, folder / "saved")
    model = json.loads(path.read_text())["model"]
    # As in GLM's, some tokens are then out of the merges' reach.
    merges = [merge for i, merge in enumerate(model["merges"]) if i % 20 != 19]
    glm = model | {"merges": merges, "ignore_merges": True}
    yield from_json("GLM's rules", folder / "glm.json", glm, cases.PRE_TOKENIZERS["glm"])
    spelled = (token for token in model["vocab"] if set(token) <= cases.BYTE_OF.keys())
    tokens = [cases.unspell(token) for token in sorted(spelled, key=model["vocab"].get)]
    yield from_ranks("Kimi's rules", folder / "kimi", tokens)


def probing_vocabularies(folder: Path) -> Iterator[Subject]:
    """A real one hides most cuts beside rare characters. In these, any byte merges with ASCII."""
    pairs = [(a, b) for a in range(256) for b in range(256) if min(a, b) < 0x80]
    random.Random(0).shuffle(pairs)
    tokens = [bytes([byte]) for byte in range(256)] + [bytes(pair) for pair in pairs]
    model = dict(
        type="BPE",
        vocab={cases.spell(token): i for i, token in enumerate(tokens)},
        merges=[[cases.SPELLING[byte] for byte in pair] for pair in pairs],
    )
    for name, pre_tokenizer in cases.PRE_TOKENIZERS.items():
        yield from_json(f"{name}, probing", folder / "probe.json", model, pre_tokenizer)
    qwen = cases.sequence([cases.QWEN], cases.byte_level())
    yield from_json("qwen, probing", folder / "probe.json", model, qwen, normalizer={"type": "NFC"})
    yield from_ranks("kimi, probing", folder / "probe", tokens)


def random_characters(draw: random.Random, count: int, *ranges: range) -> list[str]:
    codes = (draw.choice(draw.choice(ranges)) for _ in range(count))
    return [chr(code) for code in codes if code not in SURROGATES]


def unnormalized(draw: random.Random) -> str:
    """Every decomposable character, whole and decomposed, among random combining marks."""
    characters = [chr(code) for code in range(0x30000) if code not in SURROGATES]
    marks = [c for c in characters if unicodedata.combining(c)]
    return "".join(
        form + "".join(draw.choices(marks, k=draw.randrange(3)))
        for c in characters
        if (parts := unicodedata.normalize("NFD", c)) != c
        for form in (c, parts, parts[0], parts[-1])
    )


def texts(seed: int, more: Sequence[Path]) -> dict[str, str]:
    def files(pattern: str) -> str:
        return "".join(path.read_text() for path in sorted(ROOT.glob(pattern)))

    draw = random.Random(seed)
    cjk = (
        range(0x4E00, 0xA000),
        range(0x4E00, 0x5000),
        range(0x3000, 0x3100),
        range(0xAC00, 0xD7A4),
    )
    emoji = (range(0x1F300, 0x1FB00), range(0x2600, 0x27C0), range(0x200D, 0x200E), range(32, 34))
    planes = (range(0x80), range(0x3000), range(0x10000), range(0x20000), range(0x110000))
    return {
        "prose": files("docs/*/*.md"),
        "code": files("src/engine/model/*.c") + files("bench/*.py"),
        "CJK": "".join(random_characters(draw, 30_000, *cjk)),
        "emoji": "".join(random_characters(draw, 20_000, *emoji)),
        "random Unicode": "".join(random_characters(draw, 60_000, *planes)),
        "hard cases": cases.mixture(draw, 40_000),
        "combining marks": unnormalized(draw),
        "long runs": "".join(fragment * 700 for fragment in cases.FRAGMENTS),
        "long words": " ".join(
            "".join(draw.choices(letters, k=20_000))
            for letters in ("ab", "etaoin", "=-", " \t", "的一是了我不人在", "😀👍🏽")
        ),
        **{path.name: path.read_bytes().decode() for path in more},
    }


def code_points() -> str:
    """All of the planes that have characters, and a sample of the rest, each after every probe."""
    codes = [*range(0x34000), *range(0xE0000, 0xE0200), *range(0x34000, 0x110000, 257)]
    characters = (chr(code) for code in codes if code not in SURROGATES)
    return "".join(character.join(PROBES) + character + "\n" for character in characters)


def moxie(program: Path, subject: Subject, data: bytes, *options: str) -> bytes:
    command = [str(program), "tokenize", "--tokenizer", str(subject.path), *options]
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout


def agrees(program: Path, subject: Subject, name: str, text: str) -> bool:
    printed = moxie(program, subject, text.encode())
    ours, theirs = json.loads(printed), subject.encode(text)
    problem = ""
    if ours != theirs:
        at = next(
            i for i, (a, b) in enumerate(zip([*ours, -1], [*theirs, -2], strict=False)) if a != b
        )
        around = json.dumps(ours[max(0, at - 4) : at + 4]).encode()
        context = moxie(program, subject, around, "--decode").decode(errors="replace")
        problem = f"{ours[at : at + 4]} is not {theirs[at : at + 4]}, in {context!a}"
    elif subject.is_lossless and moxie(program, subject, printed, "--decode") != text.encode():
        problem = "decoding gives another text"
    print(f"{subject.name}, {name}: {len(theirs):,} ids; {problem or 'equal'}", flush=True)
    return not problem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="tokenizer.json files beside GPT-2's")
    parser.add_argument("--text", action="append", type=Path, default=[], help="one more text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="leave out the walk over code points")
    parser.add_argument("--moxie", type=Path, default=ROOT / "build" / "moxie")
    options = parser.parse_args()
    files = {"GPT-2": Path(hf_hub_download("openai-community/gpt2", "tokenizer.json"))}
    files |= {str(path): path for path in options.files}
    usual = texts(options.seed, options.text)
    probing = {name: usual[name] for name in ("hard cases", "long words", "combining marks")}
    probing |= {} if options.quick else {"code points": code_points()}
    with tempfile.TemporaryDirectory() as folder:
        results = [
            agrees(options.moxie, subject, name, text)
            for subjects, chosen in (
                (real_vocabularies(files, Path(folder)), usual),
                (probing_vocabularies(Path(folder)), probing),
            )
            for subject in subjects
            for name, text in chosen.items()
        ]
    print(f"{sum(results)} of {len(results)} are equal")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
