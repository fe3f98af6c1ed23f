"""Check that random rows give the same tokens in every file that `datasets` and pandas write.

Usage: rows_parity.py [ROWS]. It needs datasets and pandas.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets

MOXIE = os.environ.get("MOXIE", Path(__file__).resolve().parents[2] / "build" / "moxie")
PIECES = ["a", "the ", '"', '""', ",", ";", "\t", "\n", "\r\n", "\\", " ", "é", "专家", "😀"]
PIECES += ["007", "NA", "null", "[", "{", "1e3", "'"]


def text():
    return "".join(random.choices(PIECES, k=random.choice([1, 2, 30, 200])))


def turns(role, content, user, assistant):
    count = 2 * random.randint(1, 3)
    return [{role: [user, assistant][i % 2], content: text()} for i in range(count)]


LAYOUTS = {
    "text": lambda: {"text": text(), "id": random.getrandbits(60)},
    "pairs": lambda: {"question": text(), "answer": text()},
    "alpaca": lambda: {
        "instruction": text(),
        "input": random.choice(["", text()]),
        "output": text(),
        "system": random.choice([None, text()]),
        "history": [[text(), text()] for _ in range(random.randint(0, 2))],
    },
    "sharegpt": lambda: {"conversations": turns("from", "value", "human", "gpt")},
    "openai": lambda: {"messages": turns("role", "content", "user", "assistant")},
}


def write_files(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "indented.json").write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-8")
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(folder / "datasets.parquet", batch_size=300)
    dataset.to_json(folder / "datasets.json")
    dataset.save_to_disk(folder / "saved", num_shards=2)
    dataset.to_pandas().to_parquet(folder / "pandas.parquet", compression="zstd")
    flat = [{k: json.dumps(v) if isinstance(v, list) else v for k, v in r.items()} for r in rows]
    frame = datasets.Dataset.from_list(flat).to_pandas()
    frame.to_csv(folder / "indexed.csv.gz")
    frame.to_csv(folder / "tabs.tsv", sep="\t", index=False)
    options = {"sep": ";", "encoding": "utf-16", "lineterminator": "\r\n", "index": False}
    frame.to_csv(folder / "excel.csv", **options)


def tokens_of(path, work):
    settings = [f"data.path={path}", f"data.cache={work}/cache", "data.chat=chatml"]
    done = subprocess.run([MOXIE, "data", *settings, f"--out={work}/out"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return [file.read_bytes() for file in sorted(work.glob("out.*")) if file.suffix != ".json"]


random.seed(0)
datasets.disable_progress_bars()
for name, make_row in LAYOUTS.items():
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work) / "files"
        folder.mkdir()
        write_files(folder, [make_row() for _ in range(int((sys.argv[1:] or [2000])[0]))])
        expected = tokens_of(folder / "rows.jsonl", Path(work))
        for path in sorted(folder.iterdir()):
            assert tokens_of(path, Path(work)) == expected, f"{name}: {path.name} differs"
        print(f"{name}: {len(list(folder.iterdir()))} files give the same tokens")
