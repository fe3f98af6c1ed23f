#!/usr/bin/env python3
"""Checks the includes of src/ against scripts/allowed_includes.txt, and that they form no cycle."""

import graphlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "src"
TABLE = ROOT / "scripts" / "allowed_includes.txt"


def read_table() -> dict[str, list[str]]:
    rows = re.sub(r"#.*", "", TABLE.read_text()).replace("\n ", " ").splitlines()
    return {row.split(":")[0]: row.split(":")[1].split() for row in rows if row.strip()}


def module_of(path: str) -> str:
    """Return the path without its suffix, so that a header and its source count as one file."""
    return str(Path(path).with_suffix(""))


def main() -> None:
    table = read_table()
    problems = []
    graph: dict[str, set[str]] = {}
    for source in sorted(SOURCES.rglob("*")):
        if source.suffix not in (".c", ".h", ".cu", ".cuh"):
            continue
        path = str(source.relative_to(SOURCES))
        rows = [row for row in table if path.startswith(row)]
        allowed = (*rows, *(prefix for row in rows for prefix in table[row]))
        for header in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
            if not header.startswith(allowed):
                problems.append(f"src/{path} may not include {header}")
            if module_of(header) != module_of(path):
                graph.setdefault(module_of(path), set()).add(module_of(header))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        problems.append("these include one another: " + " -> ".join(reversed(cycle.args[1])))
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
