"""Rewrites unicode_tables.c from what the `tokenizers` library's patterns match."""

import itertools
import textwrap
from pathlib import Path

import tokenizers
from tokenizers import Regex, pre_tokenizers

CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Co"
END = 0x110000
CHARACTERS = "".join(chr(code) for code in range(END) if not 0xD800 <= code < 0xE000)
OUT = Path(__file__).parents[2] / "src/io/tokenizer/unicode_tables.c"


def matched_by(pattern: str) -> str:
    split = pre_tokenizers.Split(Regex(pattern + "+"), "removed", invert=True)
    return "".join(piece for piece, _ in split.pre_tokenize_str(CHARACTERS))


def digits() -> str:
    """Those of the Digits step, which asks Rust and not the pattern library."""
    pieces = pre_tokenizers.Digits().pre_tokenize_str(CHARACTERS)
    return "".join(piece for piece, _ in pieces[1::2])


def table(name: str, members: dict[str, str]) -> str:
    labels = ["-"] * END
    for label, characters in members.items():
        for character in characters:
            labels[ord(character)] = label
    runs = " ".join(f"{label}{len(list(run))}" for label, run in itertools.groupby(labels))
    lines = textwrap.wrap(runs, 92, break_on_hyphens=False)
    return f"const char {name}[] =" + "".join(f'\n    "{line} "' for line in lines) + ";\n"


def main() -> None:
    tables = [
        table("UNICODE_CATEGORIES", {c: matched_by(rf"\p{{{c}}}") for c in CATEGORIES.split()}),
        table("UNICODE_SCRIPTS", {"Han": matched_by(r"\p{Han}")}),
        table("UNICODE_SPACES", {"Space": matched_by(r"\s")}),
        table("UNICODE_NUMERALS", {"Numeral": digits()}),
    ]
    OUT.write_text(
        f"// Written by tests/oracle/{Path(__file__).name} with tokenizers "
        f"{tokenizers.__version__}.\n"
        '#include "io/tokenizer/unicode_tables.h"\n\n// clang-format off\n' + "\n".join(tables)
    )


if __name__ == "__main__":
    main()
