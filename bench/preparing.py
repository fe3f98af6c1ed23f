"""Measure the speed and memory of `moxie data` on each input format, on one core and on all."""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BUILD, describe_exit, print_heading, print_row, wait_for

MEGABYTE = 1_000_000
DOCUMENT = 4096  # characters


def write_inputs(folder: Path, text: str, copies: int) -> list[Path]:
    pieces = [text[at : at + DOCUMENT] for at in range(0, len(text), DOCUMENT)]
    chats = [{"prompt": piece[:100], "completion": piece[100:]} for piece in pieces]
    contents = {
        "text.txt": text,
        "documents.jsonl": "".join(json.dumps({"text": piece}) + "\n" for piece in pieces),
        "conversations.jsonl": "".join(json.dumps(chat) + "\n" for chat in chats),
    }
    files = {name: content.encode() for name, content in contents.items()}
    files["documents.jsonl.gz"] = gzip.compress(files["documents.jsonl"])
    if shutil.which("zstd"):
        packed = subprocess.check_output(["zstd", "-c"], input=files["documents.jsonl"])
        files["documents.jsonl.zst"] = packed
    for name, content in files.items():
        with (folder / name).open("wb") as file:
            file.writelines(content for _ in range(copies))
    return [folder / name for name in files]


def prepare(path: Path, tokenizer: str, threads: int) -> tuple[float, int]:
    """Run `moxie data`, and return its time in seconds and its peak resident memory in bytes."""
    folder = path.parent
    settings = [f"data.path={path}", f"data.tokenizer={tokenizer}", f"train.threads={threads}"]
    settings += [f"data.cache={folder}/cache", "train.seq_len=8192", f"--out={folder}/prepared"]
    with (folder / "log").open("wb") as log:
        start = time.perf_counter()
        process = subprocess.Popen([BUILD / "moxie", "data", *settings], stdout=log, stderr=log)
        usage = wait_for(process)
        seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"Moxie {describe_exit(process.returncode)}:\n{(folder / 'log').read_text()}")
    return seconds, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="as for data.tokenizer")
    parser.add_argument("text", type=Path, help="a UTF-8 file, which is repeated")
    parser.add_argument("--megabytes", type=int, default=200)
    arguments = parser.parse_args()
    size, cores = arguments.text.stat().st_size, len(os.sched_getaffinity(0))
    copies = max(1, arguments.megabytes * MEGABYTE // size)
    megabytes = copies * size / MEGABYTE
    print_heading(f"{megabytes:.0f} MB of text as", "MB/s, 1 core", f"{cores} cores", "Peak MB")
    with tempfile.TemporaryDirectory() as folder:
        for path in write_inputs(Path(folder), arguments.text.read_text("utf-8"), copies):
            runs = [prepare(path, arguments.tokenizer, threads) for threads in (1, cores)]
            speeds = [f"{megabytes / seconds:.0f}" for seconds, _ in runs]
            print_row([path.name, *speeds, f"{runs[-1][1] / MEGABYTE:.0f}"])


if __name__ == "__main__":
    main()
