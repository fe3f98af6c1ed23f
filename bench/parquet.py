"""Measure whether `moxie data` takes more memory for ten times the Parquet. It needs pyarrow."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import measure, print_heading, print_row

DOCUMENT = 4096  # characters
ROW_GROUP = 1000


def make_rows(kind: str, text: str, count: int) -> list[dict[str, object]]:
    starts = random.Random(0).choices(range(len(text) - DOCUMENT), k=count)
    pieces = [f"{row} {text[at : at + DOCUMENT]}" for row, at in enumerate(starts)]
    if kind == "Documents":
        return [{"text": piece} for piece in pieces]
    turns = [[("user", piece[:100]), ("assistant", piece[100:])] for piece in pieces]
    return [{"messages": [{"role": r, "content": c} for r, c in pair]} for pair in turns]


def write_file(folder: Path, rows: list[dict[str, object]], row_group: int | None) -> Path:
    if row_group is None:
        with (folder / "rows.jsonl").open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        return folder / "rows.jsonl"
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=row_group)
    return folder / "rows.parquet"


def peak_megabytes(rows: list[dict[str, object]], row_group: int | None, tokenizer: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        path = write_file(Path(name), rows, row_group)
        settings = [f"data.path={path}", f"data.tokenizer={tokenizer}", "data.cache=cache"]
        words = ["data", *settings, "train.seq_len=8192", "--out=prepared"]
        return measure(words, Path(name)).megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="as for data.tokenizer; a path must be absolute")
    parser.add_argument("text", type=Path, help="a UTF-8 file, from which the rows are drawn")
    parser.add_argument("--megabytes", type=int, default=50, help="the smaller size of the text")
    arguments = parser.parse_args()
    text, size = arguments.text.read_text("utf-8"), arguments.megabytes
    count = size * 1_000_000 // DOCUMENT
    files = {
        f"Parquet, row groups of {ROW_GROUP:,}": ROW_GROUP,
        "Parquet, one row group": 10 * count,
        "JSON Lines": None,
    }
    print_heading("Rows", "File", f"Peak MB for {size} MB of text", f"for {10 * size} MB")
    for kind in ["Documents", "Conversations"]:
        rows = make_rows(kind, text, 10 * count)
        for name, row_group in files.items():
            peaks = [
                peak_megabytes(r, row_group, arguments.tokenizer) for r in (rows[:count], rows)
            ]
            print_row([kind, name, *(f"{peak:.0f}" for peak in peaks)])


if __name__ == "__main__":
    main()
