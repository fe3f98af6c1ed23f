"""Megatron's reader opens the datasets that Moxie writes, and Moxie opens those of its builder."""

import argparse
import gzip
import importlib
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
import types
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy
import torch
from tokenizers import Tokenizer

ROOT = Path(__file__).resolve().parents[2]
MOXIE = ROOT / "build" / "moxie"
WORDS = [*"the router sends each token it's 12345 . 专家。 é 🙂".split(), " ", "  ", "\n", "\r\n\n"]
EVERYTHING = ("--show=1e9", "--tokens=1e9")


def import_megatron() -> Any:
    """Without the packages' __init__.py, which import its GPU kernels."""
    spec = importlib.util.find_spec("megatron")
    if not spec or not spec.submodule_search_locations:
        sys.exit("this needs `pip install --no-deps megatron-core`")
    core = Path(next(iter(spec.submodule_search_locations))) / "core"
    for name, folder in (("megatron.core", core), ("megatron.core.datasets", core / "datasets")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    logs = sys.modules["megatron.core.utils"] = types.ModuleType("megatron.core.utils")
    vars(logs)["log_single_rank"] = lambda *_: None
    return importlib.import_module("megatron.core.datasets.indexed_dataset")


def moxie_data(folder: Path, *arguments: str) -> Any:
    command = [str(MOXIE), "data", "--json", f"data.cache={folder}/cache", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def check(what: str, agrees: bool) -> bool:
    print("ok  " if agrees else "FAIL", what)
    return agrees


def read_documents(megatron: Any, prefix: Path) -> list[list[int]]:
    dataset = megatron.IndexedDataset(str(prefix))
    marks = dataset.document_indices.tolist()
    return [numpy.concatenate(dataset[first:end]).tolist() for first, end in pairwise(marks)]


def build(megatron: Any, prefix: Path, documents: list[list[list[int]]], dtype: type) -> None:
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in documents:
        for ids in sequences:
            builder.add_item(torch.tensor(ids))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


def it_opens_ours(megatron: Any, folder: Path, home: Path, rng: random.Random) -> bool:
    tokenizer = Tokenizer.from_file(str(home / "tokenizer.json"))
    eos = json.loads((home / "tokenizer_config.json").read_text()).get("eos_token", "<|endoftext|>")
    end = tokenizer.token_to_id(eos if isinstance(eos, str) else eos["content"])
    texts = ["".join(rng.choices(WORDS, k=rng.randint(1, 400))) for _ in range(2000)]
    with gzip.open(folder / "a.jsonl.gz", "wt") as lines:
        lines.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    texts.append("".join(rng.choices(WORDS, k=500_000)))  # which Moxie cuts among its threads
    (folder / "b.txt").write_bytes(texts[-1].encode())
    paths = f"data.path={folder}/a.jsonl.gz,{folder}/b.txt"
    moxie_data(folder, paths, f"data.tokenizer={home}", f"--out={folder}/ours")

    expected = [[*e.ids, end] for e in tokenizer.encode_batch(texts, add_special_tokens=False)]
    dtype = megatron.DType.optimal_dtype(tokenizer.get_vocab_size())
    build(megatron, folder / "theirs", [[ids] for ids in expected], dtype)
    same_files = all(
        (folder / f"ours.{kind}").read_bytes() == (folder / f"theirs.{kind}").read_bytes()
        for kind in ("bin", "idx")
    )
    tokens = sum(map(len, expected))
    reads = check(
        f"{home.name}: it reads our {tokens:,} tokens as those of the tokenizers library",
        read_documents(megatron, folder / "ours") == expected,
    )
    return check(f"{home.name}: its builder writes the same bytes", same_files) and reads


def it_opens_our_conversations(megatron: Any, folder: Path) -> bool:
    stored = ROOT / "tests" / "fixtures" / "data_v1"
    settings = (f"data.path={stored}/chats.jsonl", f"data.tokenizer={stored}")
    report = moxie_data(folder, *settings, f"--out={folder}/chats", *EVERYTHING)
    expected = [sample["ids"] for sample in report["samples"]]
    return check(
        "it reads our conversations", read_documents(megatron, folder / "chats") == expected
    )


def we_open_its(megatron: Any, folder: Path, dtype: type, rng: random.Random) -> bool:
    most = min(numpy.iinfo(dtype).max, 200_000)
    documents = [
        [rng.choices(range(most + 1), k=rng.randint(0, 50)) for _ in range(rng.randint(0, 3))]
        for _ in range(300)
    ]
    build(megatron, folder / "built", documents, dtype)
    report = moxie_data(folder, f"data.path={folder}/built", *EVERYTHING)
    expected = [[token for ids in sequences for token in ids] for sequences in documents]
    return check(
        f"we read its {dtype.__name__}", [sample["ids"] for sample in report["samples"]] == expected
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", nargs="*", type=Path, help="folders of further tokenizers")
    homes = [ROOT / "tests" / "fixtures" / "data_v1", *parser.parse_args().tokenizers]
    megatron, rng = import_megatron(), random.Random(0)
    dtypes = (numpy.uint8, numpy.int8, numpy.int16, numpy.uint16, numpy.int32, numpy.int64)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [
            *(it_opens_ours(megatron, folder, home.absolute(), rng) for home in homes),
            it_opens_our_conversations(megatron, folder),
            *(we_open_its(megatron, folder, dtype, rng) for dtype in dtypes),
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
