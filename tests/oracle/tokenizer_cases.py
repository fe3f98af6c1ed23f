"""The families' patterns, texts that strain them, and the libraries' tokenizers to compare with."""

import base64
import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tiktoken

Json = dict[str, Any]

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
REST = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
GLM = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|" + REST
QWEN = GLM.replace("{1,3}", "")
CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI = (
    rf"[\p{{Han}}]+|[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}*{SMALL}+{CONTRACTION}?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}+{SMALL}*{CONTRACTION}?|{REST}"
)
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
)
DEEPSEEK_V2 = (  # its list of letters is longer
    "[\r\n]",
    "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u0400-\u0481\U00010400-\U0001044f]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
)
# The rest of the syntax that Moxie accepts.
ODD = (
    r"(?>\x41+|\u00e9)(?=\d)|\D\x{1F600}+?|(ab)++|(?i:[^a-j\x00-\x40]k)|[\t-\r\-]{2,}|.\P{C}$"
    r"|[\P{L}&&[^\S\f]]\.|\p{Sm}\p{Z}?|\p{C}{2}"
)


def byte_level(regex: bool = False, space: bool = False) -> Json:
    return dict(type="ByteLevel", add_prefix_space=space, trim_offsets=False, use_regex=regex)


def sequence(patterns: Iterable[str], *last: Json) -> Json:
    splits = [
        dict(type="Split", pattern={"Regex": pattern}, behavior="Isolated", invert=False)
        for pattern in patterns
    ]
    return dict(type="Sequence", pretokenizers=[*splits, *last])


PRE_TOKENIZERS = {
    "gpt2": byte_level(regex=True),
    "glm": sequence([GLM], byte_level()),
    "deepseek-v3": sequence(DEEPSEEK_V3, byte_level()),
    "deepseek-v2": sequence(DEEPSEEK_V2, dict(type="Digits", individual_digits=True), byte_level()),
    "prefix-space": sequence(
        [], dict(type="Digits", individual_digits=False), byte_level(regex=True, space=True)
    ),
    "odd-syntax": sequence([ODD], byte_level(space=True)),
}

PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in PRINTED} | {
    byte: chr(256 + i) for i, byte in enumerate(b for b in range(256) if b not in PRINTED)
}
BYTE_OF = {character: byte for byte, character in SPELLING.items()}


def spell(token: bytes) -> str:
    return "".join(SPELLING[byte] for byte in token)


def unspell(text: str) -> bytes:
    return bytes(BYTE_OF[character] for character in text)


def added_token(index: int, text: str, normalized: bool = False) -> Json:
    flags = dict(single_word=False, lstrip=False, rstrip=False, special=not normalized)
    return dict(id=index, content=text, normalized=normalized, **flags)


def tokenizer_json(model: Json, pre_tokenizer: Json) -> Json:
    """Its added tokens overlap each other, within each of the two kinds and across them."""
    added = {"<|user|>": False, "<|user|>\n": False, "<think>": True, "k><|": False, "|>x": True}
    first = len(model["vocab"])
    return dict(
        version="1.0",
        added_tokens=[added_token(first + i, *token) for i, token in enumerate(added.items())],
        pre_tokenizer=pre_tokenizer,
        decoder=byte_level(),
        model=model,
    )


def write_ranks(folder: Path, tokens: Sequence[bytes]) -> tiktoken.Encoding:
    """Writes them as Kimi's files, and sets tiktoken up as Kimi's code does."""
    first = len(tokens)
    names = {first: "[BOS]", first + 1: "[EOS]", first + 3: "<|user|>"}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    config = dict(
        tokenizer_class="TikTokenTokenizer",
        bos_token="[BOS]",
        eos_token="[EOS]",
        added_tokens_decoder={index: {"content": name} for index, name in names.items()},
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n")
    return tiktoken.Encoding(
        "kimi",
        pat_str=KIMI,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={
            names.get(i, f"<|reserved_token_{i}|>"): i for i in range(first, first + 256)
        },
    )


# Unicode 15, 15.1 and 16 added the letters and digits of the last line.
FRAGMENTS = [
    *" \n\t\r'.,-_$+/<|>xkaA1",
    *("  ", "\r\n", " \n\n ", "'s", "'T", "'Re", "'LL", "'\u017f", "\u212a", "\0", "\x1c", "\x7f"),
    *("the", " The", "HTTPServer", "camelCase", "ab", "aaaaa", "12345", "3.14", "();", "=="),
    *("<|user|>", "<|user", "<think>", "[EOS]", "<|endoftext|>", "<\uff5cUser\uff5c>"),
    *("你好", "世界", "。", "こんにちは", "カタカナー", "々", "한국어", "мир", "Ελλάς", "مرحبا"),
    *("नमस्ते", "é", "e\u0301", "ǅ", "ʰ", "ß", "½", "Ⅷ", "٣٤", "→", "€", "\U00020000"),
    *("😀", "👩\u200d💻", "🇯🇵", "👍🏽", "❤\ufe0f", "\ufeff", "\ue000", "\U0010ffff"),
    *("\x85", "\xa0", "\u180e", "\u2028", "\u200b", "\u3000", "\v", "\f"),
    *("\U00011f04", "\U0001e4f0", "\U0002ebf0", "\u1c89", "\U00010d40", "\U000105c0"),
]


def mixture(draw: random.Random, count: int, more: Sequence[str] = ()) -> str:
    return "".join(draw.choices([*FRAGMENTS, *more], k=count))
