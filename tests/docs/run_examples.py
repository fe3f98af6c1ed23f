"""Runs the examples of the README and the manual, each page in a copy of one prepared folder.

`moxie` there is the real program, with its long runs cut short: see shorten.sh. A block after the
line `<!-- not run: REASON -->` needs what a test cannot have. Its commands, options and keys must
still exist.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOXIE = ROOT / "build" / "moxie"
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n)?^```(sh|yaml)\n(.*?)^```", re.M | re.S)

# What the pages take for granted. The hub's cache has a small stand-in for GLM-5.1.
PREPARATION = """
cat "$ROOT"/docs/*/*.md | tee book.txt text.txt >tinyshakespeare.txt
cp "$ROOT/LICENSE" other.txt
echo 'extends: tiny' | tee my.yaml >RECIPE
echo 'data: {path: book.txt}' >>my.yaml
echo 'extends: h100' >my-chip.yaml
cp "$ROOT/tests/fixtures/glm/batch.safetensors" in.safetensors
mkdir shards && cp documents.jsonl shards/
sed 's/is followed by/precedes/g' documents.jsonl | zstd -qo code.jsonl.zst
moxie train my.yaml out=runs/book
moxie train my.yaml precision=mxfp8 out=runs/mxfp8
cp -r runs/book runs/bf16
moxie train model.weights=runs/book data.path=chats.jsonl out=runs/tuned
moxie export runs/book MODEL
moxie train my.yaml model.num_hidden_layers=7 out=deeper
cache=hub/models--zai-org--GLM-5.1 commit=$(printf %040d 1)
mkdir -p $cache/refs && printf $commit >$cache/refs/main
moxie export deeper $cache/snapshots/$commit
"""
# These begin by making what the others are given.
MAKES_ITS_OWN = {
    "README.md": ["runs"],
    "launch.md": ["runs"],
    "weights.md": ["runs"],
}


def run(script: str, folder: Path) -> str | None:
    variables = {
        "ROOT": ROOT,
        "PATH": f"{folder / 'build'}:{os.environ['PATH']}",
        "IMAGE": "example.test/moxie:1",
        "HF_HUB_OFFLINE": 1,
        "OMP_WAIT_POLICY": "passive",
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "OMPI_MCA_mpi_yield_when_idle": 1,
        "OMPI_MCA_rmaps_base_oversubscribe": 1,
        **dict.fromkeys(["HF_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"], folder),
        "HF_HUB_CACHE": folder / "hub",
    }
    done = subprocess.run(
        ["bash", "-exo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    return "\n".join(done.stdout.splitlines()[-8:]) if done.returncode else None


def prepare(folder: Path) -> None:
    (folder / "build").mkdir(parents=True)
    (folder / "build" / "moxie").symlink_to(ROOT / "tests/docs/shorten.sh")
    chats = [{"prompt": f"What is {i} + 1?", "completion": str(i + 1)} for i in range(300)]
    texts = [{"text": f"{i} is followed by {i + 1}. " * 9} for i in range(300)]
    for name, lines in [("chats", chats), ("questions", chats[:2]), ("documents", texts)]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if failure := run(PREPARATION, folder):
        sys.exit(failure)


@cache
def help_for(topic: str) -> str:
    return subprocess.run([MOXIE, "help", topic], capture_output=True, text=True).stdout


def unknown_words(script: str) -> list[str]:
    unknown = []
    lines = re.sub(r"#.*", "", script.replace("\\\n", " "))
    for command, rest in re.findall(r"(?:^|[ /])moxie ([a-z]+)([^|&;\n]*)", lines, re.M):
        options = re.findall(r" (--[a-z-]+)", rest)
        keys = re.findall(r" ((?!env\.)[a-z_.0-9]+)=", rest)
        unknown += [] if help_for(command) else [command]
        unknown += [o for o in options if not re.search(rf"{o}\b", help_for(command))]
        unknown += [k for k in keys if not re.search(rf"^{k}\b", help_for("settings"), re.M)]
    return unknown


def check_page(page: Path, work: Path) -> tuple[int, int, list[str]]:
    """How many of its blocks ran, how many were only read, and what failed."""
    folder = shutil.copytree(work / "prepared", work / page.name, symlinks=True)
    for name in MAKES_ITS_OWN.get(page.name, []):
        shutil.rmtree(folder / name)
    ran, read, failures = 0, 0, []
    for is_excused, language, text in BLOCK.findall(page.read_text()):
        if is_excused:
            read += 1
            failure = " ".join(unknown_words(text))
        elif language == "yaml":
            ran += 1
            (folder / "example.yaml").write_text(text)
            is_profile = "memory_gib:" in text
            failure = run(
                f"moxie {'hardware' if is_profile else 'recipes --resolved'} example.yaml", folder
            )
        else:
            ran += 1
            failure = run(text, folder)
        failures += [f"{page.name}: {failure}"] if failure else []
    shutil.rmtree(folder)
    return ran, read, failures


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: the link to {path}#{anchor} is broken")
    return broken


def main() -> None:
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
    chosen = [page for page in pages if page.name in sys.argv[1:]] or pages
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(os.cpu_count()) as pool:
        prepare(Path(work, "prepared"))
        ran, read, failed = zip(
            *pool.map(lambda page: check_page(page, Path(work)), chosen), strict=True
        )
    failures = list(chain(*failed, *map(broken_links, pages)))
    print(*failures, f"{sum(ran)} examples ran, and {sum(read)} were only read.", sep="\n\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
