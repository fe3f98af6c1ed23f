"""Check, with GPT-2's tokenizer from the real hub, that Moxie and huggingface_hub share a cache."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download, scan_cache_dir
from huggingface_hub.utils import WeakFileLock
from tokenizers import Tokenizer

MOXIE = Path(__file__).resolve().parents[2] / "build" / "moxie"
MODEL = "openai-community/gpt2"
TEXT = "One cache serves both: 缓存 🙂\n"


def start_moxie(cache: Path, name: str = MODEL, offline: bool = False) -> "subprocess.Popen[bytes]":
    variables = {
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": str(int(offline)),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    return subprocess.Popen(
        [MOXIE, "tokenize", "--tokenizer", name],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(moxie: "subprocess.Popen[bytes]", ids: list[int]) -> str:
    output, notes = moxie.communicate(TEXT.encode())
    assert moxie.returncode == 0, notes.decode()
    assert json.loads(output) == ids, output
    return notes.decode()


def download(cache: Path, file: str = "tokenizer.json", offline: bool = False) -> Path:
    return Path(
        hf_hub_download(MODEL, file, cache_dir=cache, token=False, local_files_only=offline)
    )


def check_they_use_ours(cache: Path, theirs: Path, ids: list[int]) -> None:
    finish(start_moxie(cache), ids)
    ours = download(cache, offline=True)
    assert ours.read_bytes() == theirs.read_bytes()
    assert (ours.parent.name, ours.readlink()) == (theirs.parent.name, theirs.readlink())
    before = ours.stat()
    after = download(cache).stat()
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)
    scan = scan_cache_dir(cache)
    assert not scan.warnings, scan.warnings
    ((revision,),) = (repository.revisions for repository in scan.repos)
    assert revision.refs == {"main"}
    print("huggingface_hub uses Moxie's", *sorted(file.file_name for file in revision.files))


def check_we_use_theirs(cache: Path, theirs: Path, ids: list[int]) -> None:
    before = theirs.stat()
    finish(start_moxie(cache, offline=True), ids)
    finish(start_moxie(cache, f"{MODEL}@{theirs.parent.name}", offline=True), ids)
    assert "downloading" not in finish(start_moxie(cache), ids)
    assert (before.st_ino, before.st_mtime_ns) == (theirs.stat().st_ino, theirs.stat().st_mtime_ns)
    print("Moxie uses huggingface_hub's files, online and offline")


def check_lock_and_resume(cache: Path, theirs: Path, ids: list[int]) -> None:
    etag, folder, whole = theirs.readlink().name, theirs.parents[2].name, theirs.read_bytes()
    partial = cache / folder / "blobs" / f"{etag}.incomplete"
    lock = cache / ".locks" / folder / f"{etag}.lock"
    for path in partial, lock:
        path.parent.mkdir(parents=True)
    partial.write_bytes(whole[: len(whole) // 2])
    with WeakFileLock(lock):
        moxie = start_moxie(cache)
        assert moxie.stderr and b"waiting for another process" in moxie.stderr.readline()
    notes = finish(moxie, ids)
    assert "resuming tokenizer.json" in notes and "again" not in notes, notes
    assert download(cache, offline=True).read_bytes() == whole
    print("Moxie waits for huggingface_hub's lock, and resumes half a file")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        theirs = download(root / "theirs")
        ids = Tokenizer.from_file(str(theirs)).encode(TEXT).ids
        check_they_use_ours(root / "ours", theirs, ids)
        check_we_use_theirs(root / "theirs", theirs, ids)
        check_lock_and_resume(root / "shared", theirs, ids)


if __name__ == "__main__":
    main()
