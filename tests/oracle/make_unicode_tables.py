"""Rewrites unicode_tables.c from what the `tokenizers` library's patterns match and normalize."""

import itertools
import textwrap
from pathlib import Path

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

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


def nfc_classes() -> dict[str, str]:
    """The classes that nfc.c defines, found by running the library's NFC and NFD."""
    nfc, nfd = normalizers.NFC().normalize_str, normalizers.NFD().normalize_str
    decomposed = {c: parts for c in CHARACTERS if (parts := nfd(c)) != c}
    composed = {c: parts for c, parts in decomposed.items() if nfc(c) == c}
    # NFD reorders this probe unless the character between its two marks has combining class 0.
    marks = {c for c in CHARACTERS if c not in decomposed and nfd(p := f"\u0345{c}\u0334") != p}
    unstable = marks | (decomposed.keys() - composed.keys())
    unstable |= {part for parts in composed.values() for part in parts[1:]}
    bases = composed.keys() | {parts[0] for parts in composed.values()}
    return {"Base": "".join(bases), "Unstable": "".join(unstable)}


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
        table("UNICODE_NFC", nfc_classes()),
    ]
    OUT.write_text(
        f"// Written by tests/oracle/{Path(__file__).name} with tokenizers "
        f"{tokenizers.__version__}.\n"
        '#include "io/tokenizer/unicode_tables.h"\n\n// clang-format off\n' + "\n".join(tables)
    )


if __name__ == "__main__":
    main()
