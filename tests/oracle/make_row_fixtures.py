"""Write tests/fixtures/rows: tiny Parquet and Arrow files, and the same rows as JSON Lines.

It needs pyarrow.
"""

import datetime
import decimal
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FOLDER = Path(__file__).resolve().parents[1] / "fixtures" / "rows"


def write_lines(name, rows):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (FOLDER / name).write_text(text, "utf-8")


def write_table(name, table, **options):
    pq.write_table(table, FOLDER / name, **{"write_statistics": False, **options})


def table_of(rows):
    return pa.Table.from_struct_array(pa.array(rows))


def documents():
    texts = ["one", 'tw\u00f6 "2"\n', "007", "NA", "a,b\t\\\r\n\x01", "one"]
    write_lines("documents.jsonl", [{"text": text} for text in texts])
    table = pa.table({"text": texts})
    for codec in ["none", "snappy", "gzip", "zstd", "lz4", "brotli"]:
        write_table(f"documents.{codec}.parquet", table, compression=codec, row_group_size=4)
    write_table("documents.binary.parquet", pa.table({"text": pa.array(texts, pa.binary())}))
    write_table("documents.dictionary.parquet", pa.table({"text": table[0].dictionary_encode()}))
    options = {"compression": "none", "write_page_checksum": True, "use_dictionary": False}
    write_table("documents.checksums.parquet", table, **options)
    for name, create in [("stream", pa.ipc.new_stream), ("file", pa.ipc.new_file)]:
        with create(str(FOLDER / f"documents.{name}.arrow"), table.schema) as writer:
            writer.write_table(table, max_chunksize=4)
    write_table("empty.parquet", table.slice(0, 0))


def conversation(name, parameter, kind, value):
    schema = {"type": "object", "properties": {parameter: {"type": kind}}}
    if kind == "integer":
        schema["properties"][parameter]["default"] = 1
    call = {"type": "function", "function": {"name": name, "arguments": {parameter: value}}}
    return {
        "messages": [
            {"role": "user", "content": f"Call {name}."},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "done"},
            {"role": "assistant", "content": "It is done."},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def conversations():
    rows = [
        conversation("find", "x", "string", "a\nb"),
        conversation("count", "x2", "integer", 2**53 + 1),
        conversation("scale", "x3", "number", 2.0),
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]},
    ]
    write_lines("chats.jsonl", rows)
    write_table("chats.structs.parquet", table_of(rows), row_group_size=3)
    as_text = [{key: json.dumps(value) for key, value in row.items()} for row in rows]
    write_table("chats.strings.parquet", table_of(as_text))
    items = [{key: [json.dumps(item) for item in row[key]] for key in row} for row in rows]
    write_table("chats.items.parquet", table_of(items))
    typed = {
        key: pa.array([json.dumps(row[key], indent=1) if key in row else None for row in rows])
        for key in ["messages", "tools"]
    }
    typed = {key: pa.ExtensionArray.from_storage(pa.json_(), text) for key, text in typed.items()}
    write_table("chats.json_type.parquet", pa.table(typed), store_schema=False)


def types():
    maps = pa.large_list(pa.map_(pa.string(), pa.large_string()))
    columns = {
        "maps": pa.array([[{"from": "human", "value": None}]], maps),
        "small": pa.array([-3], pa.int8()),
        "huge": pa.array([2**64 - 1], pa.uint64()),
        "single": pa.array([[0.1, float("nan")]], pa.list_(pa.float32(), 2)),
        "double": pa.array([1e22]),
        "flag": pa.array([False]),
        "day": pa.array([datetime.date(2024, 2, 29)]),
        "price": pa.array([decimal.Decimal("1.50")]),
        "image": pa.array([{"bytes": b"\x89PNG", "path": None}]),
        "nothing": pa.array([None]),
    }
    write_table("types.parquet", pa.table(columns), store_schema=False)
    replies = ["a", "b", "c", None]
    table = pa.table({"question": ["q"] * len(replies), "answer": replies})
    write_table("null_answer.parquet", table, row_group_size=3)


FOLDER.mkdir(exist_ok=True)
documents()
conversations()
types()
