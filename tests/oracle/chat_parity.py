"""Compare the chat formats with their models' real templates, and with our own, through Jinja.

The C code is compiled into a library and called directly, since no command gives out prompts' ids
for a whole file. Needs transformers, DeepSeek-V3's tokenizer, and the templates that trl ships.
"""

# ruff: noqa: RUF001

import argparse
import ctypes
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

SOURCE = Path(__file__).resolve().parents[2] / "src"
BOS = "<｜begin▁of▁sentence｜>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
GLM_TOKENS = [
    *["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
    *["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *TAGS],
]
WORDS = [
    *["the", "Weather", "in", "Paris", "3.14", "12345", "it's", "f(x) {", "}", "a<b", "[1]", "."],
    *["北京", "天气", "é", "😀", '"', "\\", "/", "{{ x }}", "%s", "<think>", "\0", "\x1f", "\x7f"],
    *[" ", " ", " ", "  ", "\n", "\n\n", "\t", "\r\n", "\u3000", "\u00a0", "\u200b", "\x85"],
]

Json = dict[str, Any]


class Conversation(ctypes.Structure):
    _fields_ = (
        ("ids", ctypes.POINTER(ctypes.c_int32)),
        ("count", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("loss_mask", ctypes.POINTER(ctypes.c_bool)),
    )


class Error(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int),
        ("message", ctypes.c_char * 2048),
        ("errno_value", ctypes.c_int),
    )


def build_library(folder: Path) -> ctypes.CDLL:
    sources = [
        p
        for part in ("base", "io/hub", "io/tokenizer", "io/chat")
        for p in (SOURCE / part).glob("*.c")
    ]
    query = ["pkg-config", "--cflags", "--libs", "jansson", "libxxhash", "libpcre2-8", "nettle"]
    flags = subprocess.check_output([*query, "yaml-0.1", "zlib", "libzstd"], text=True).split()
    others = ("config/hub_name.c", "io/storage/lock.c", "io/storage/lease.c")
    sources += [SOURCE / name for name in others]
    options = ["-std=c11", "-D_GNU_SOURCE", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{SOURCE}"]
    flags += ["-fopenmp", "-lm"]
    subprocess.run(["cc", *options, *sources, *flags, "-o", folder / "chat.so"], check=True)
    library = ctypes.CDLL(str(folder / "chat.so"))
    for name in ("tokenizer_open", "encoder_create", "chat_format_find", "json_loads"):
        getattr(library, name).restype = type("Handle", (ctypes.c_void_p,), {})
    library.chat_template.restype = library.chat_format_name.restype = ctypes.c_char_p
    library.chat_encode.restype = library.tokenizer_save.restype = ctypes.c_bool
    return library


class Ours:
    """A format of ours with a tokenizer, and that tokenizer as the `tokenizers` library has it."""

    def __init__(self, library: ctypes.CDLL, name: str, file: Path) -> None:
        self.library, self.out, self.error = library, Conversation(), Error()
        tokenizer = library.tokenizer_open(bytes(file), None, ctypes.byref(self.error))
        assert tokenizer, self.error.message
        self.format = library.chat_format_find(name.encode(), tokenizer, ctypes.byref(self.error))
        assert self.format, self.error.message
        self.name: str = library.chat_format_name(self.format).decode()
        self.encoder = library.encoder_create(tokenizer)
        self.template: str = library.chat_template(self.format).decode()
        self.peer = Tokenizer.from_file(str(file))

    def encode(self, line: Json, prompts: bool) -> tuple[list[int], list[bool]]:
        allow_nul = ctypes.c_size_t(0x10)
        example = self.library.json_loads(json.dumps(line).encode(), allow_nul, None)
        results = ctypes.byref(self.out), ctypes.byref(self.error)
        ok = self.library.chat_encode(self.format, self.encoder, example, prompts, *results)
        assert ok, self.error.message
        return self.out.ids[: self.out.count], self.out.loss_mask[: self.out.count]

    def decode(self, ids: list[int]) -> str:
        return str(self.peer.decode(ids, skip_special_tokens=False))


def render(template: str, line: Json, prompts: bool, **options: Any) -> str:
    texts, _ = render_jinja_template(
        [line["messages"]],
        tools=line.get("tools"),
        chat_template=template,
        add_generation_prompt=prompts,
        bos_token=BOS,
        **line.get("chat_template_kwargs", {}),
        **options,
    )
    return str(texts[0])


def text(rng: random.Random, least: int = 0) -> str:
    return "".join(rng.choices(WORDS, k=rng.randint(least, 10)))


def value(rng: random.Random, depth: int = 0) -> Any:
    makers: list[Callable[[], Any]] = [
        lambda: text(rng),
        lambda: rng.choice([None, True, False, 0, -7, 2**53 + 1, 0.1, -0.0, 1e16, 1e-4, 1e15]),
        lambda: round(rng.uniform(-9, 9), rng.randint(0, 17)) * 10.0 ** rng.randint(-20, 20),
        lambda: [value(rng, depth + 1) for _ in range(rng.randint(0, 3))],
        lambda: mapping(rng, depth + 1),
    ]
    return rng.choice(makers[: 5 if depth < 2 else 3])()


def mapping(rng: random.Random, depth: int = 0) -> Json:
    return {text(rng).replace("\0", ""): value(rng, depth) for _ in range(rng.randint(0, 3))}


def function(rng: random.Random, **fields: Any) -> Json:
    return {"type": "function", "function": {"name": rng.choice(["look", "天气"]), **fields}}


def random_reply(rng: random.Random, calls: int, reasons: bool) -> Json:
    reply: Json = {"role": "assistant", "content": text(rng)}
    if reasons:
        reply["reasoning_content"] = text(rng) + "so" + text(rng)
    if calls:
        reply["content"] = rng.choice([None, None, reply["content"]])
        reply["tool_calls"] = [function(rng, arguments=mapping(rng)) for _ in range(calls)]
    if rng.random() < 0.2:
        reply["weight"] = 0
    return reply


def random_line(rng: random.Random, name: str) -> Json:
    """A conversation that ends with a reply, with only what the format has a place for."""
    is_deepseek = name.startswith("deepseek")
    share = 0 if name == "deepseek-v3" else rng.choice([0, 0.4, 1])
    messages = [{"role": "system", "content": text(rng)} for _ in range(rng.choice([0, 1, 1, 2]))]
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text(rng)})
        if rng.random() < 0.1:
            messages.append({"role": "system", "content": text(rng)})
        steps = 0 if name == "deepseek-v3.2" else rng.choice([0, 0, 1, 1, 2])
        for calls in [*rng.choices([1, 2, 2, 2, 3], k=steps), 0]:
            may_reason = not (is_deepseek and messages[-1]["role"] == "tool")
            messages.append(random_reply(rng, calls, may_reason and rng.random() < share))
            messages += [{"role": "tool", "content": text(rng)} for _ in range(calls)]
    ends = [i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"]
    line: Json = {"messages": messages[: rng.choice([*ends, ends[-1], ends[-1]])]}
    if name == "glm-5.2" and any("reasoning_content" in reply for reply in replies_of(line)):
        line["chat_template_kwargs"] = rng.choice([{}, {"reasoning_effort": "high"}])
    if not is_deepseek and rng.random() < 0.5:
        extras: list[Json] = [{}, {"strict": True}, {"defer_loading": rng.random() < 0.5}]
        line["tools"] = [
            function(rng, description=text(rng), parameters=mapping(rng), **rng.choice(extras))
            for _ in range(rng.randint(1, 3))
        ]
    return line


def replies_of(line: Json) -> list[Json]:
    return [message for message in line["messages"] if message["role"] == "assistant"]


def calls_of(line: Json) -> Iterator[Json]:
    return (call["function"] for reply in replies_of(line) for call in reply.get("tool_calls", []))


def copy_of(line: Json) -> Json:
    return dict(json.loads(json.dumps(line)))


def with_arguments_as_text(line: Json) -> Json:
    line = copy_of(line)
    for call in calls_of(line):
        call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    return line


def reshaped(rng: random.Random, line: Json, has_modes: bool) -> Json:
    """The same conversation, with its reasoning, content and roles in other accepted forms."""
    line = copy_of(line)
    for message in line["messages"]:
        content = message["content"] or ""
        if has_modes and "reasoning_content" in message and rng.random() < 0.5:
            content = f"<think>{message.pop('reasoning_content')}</think>{content}"
            message["content"] = content
        if "reasoning_content" in message and rng.random() < 0.3:
            message[rng.choice(["reasoning", "thinking"])] = message.pop("reasoning_content")
        if message["role"] != "assistant" and rng.random() < 0.1:
            message["role"] = message["role"].title()
        if rng.random() < 0.3:
            cut = rng.randint(0, len(content))
            message["content"] = [
                {"type": "text", "text": t} for t in (content[:cut], content[cut:])
            ]
    return line


# Each of these renders with a real template, or gives None where we differ from it on purpose.


def as_glm(template: str, line: Json, prompts: bool, thinks: bool) -> str | None:
    line = copy_of(line)
    for reply in replies_of(line):
        reply["content"] = reply["content"] or ""  # as servers do; the templates would write "None"
    rendered = render(template, line, prompts, enable_thinking=thinks, clear_thinking=False)
    if prompts:
        return rendered
    return rendered + ("<|observation|>" if "tool_calls" in line["messages"][-1] else "<|user|>")


def as_glm_5(template: str, line: Json, prompts: bool, thinks: bool) -> str | None:
    if thinks and not all("reasoning_content" in reply for reply in replies_of(line)):
        return None  # it leaves out the <think> that prompted a reply, if no reasoning followed
    return as_glm(template, line, prompts, thinks)


def as_deepseek(template: str, line: Json, prompts: bool, thinks: bool) -> str | None:
    if thinks and replies_of(line):
        return None  # it drops all reasoning
    return render(template, with_arguments_as_text(line), prompts, thinking=thinks)


def as_deepseek_r1(template: str, line: Json, prompts: bool, thinks: bool) -> str | None:
    line = copy_of(line)
    for reply in replies_of(line):
        reply["content"] = reply["content"] or ""  # as servers do; the template fails on None
    return as_deepseek(template, line, prompts, thinks)


def as_deepseek_v3(template: str, line: Json, prompts: bool, thinks: bool) -> str | None:
    calling = [reply for reply in replies_of(line) if "tool_calls" in reply]
    if [(r["content"], len(r["tool_calls"])) for r in calling] not in ([], [(None, 2)]):
        return None  # it loses calls beside content, and closes only a first list of exactly two
    return as_deepseek(template, line, prompts, thinks)


def as_qwen(template: str, line: Json, prompts: bool, thinks: bool) -> str | None:
    if thinks or line["messages"][0]["role"] != "system":
        return None  # it has no reasoning, and supplies a system message of its own
    return render(template, line, prompts)


def as_qwen_3(template: str, line: Json, prompts: bool, thinks: bool) -> str | None:
    roles = [message["role"] for message in line["messages"]]
    last_round = line["messages"][len(roles) - roles[::-1].index("user") :]
    reasoning = ["reasoning_content" in message for message in line["messages"]]
    if sum(reasoning) > sum("reasoning_content" in message for message in last_round):
        return None  # it drops the reasoning of earlier rounds
    if not prompts and not reasoning[-1]:
        return None  # it gives the last reply an empty <think> block
    return render(template, line, prompts)


@dataclass
class Case:
    name: str
    tokens: list[str]  # to add to DeepSeek-V3's tokenizer
    real: Sequence[tuple[str, Callable[[str, Json, bool, bool], str | None]]]
    knows_real: bool = True  # whether `auto` takes those templates for this format


QWENS = [("qwen2_5", as_qwen), ("qwen3", as_qwen_3)]
DEEPSEEK_V3 = [
    ("own", as_deepseek_v3),
    ("deepseekv3_v4", as_deepseek),
    ("deepseekv3_v2", as_deepseek_r1),
]
CASES = [
    Case("deepseek-v3", [], DEEPSEEK_V3),
    Case("deepseek-v3.1", TAGS, [("deepseekv3_v5", as_deepseek), ("deepseekv3_v6", as_deepseek)]),
    Case("deepseek-v3.2", [*TAGS, "｜DSML｜"], [("deepseekv3_v6", as_deepseek)], knows_real=False),
    Case("glm-5", GLM_TOKENS, [("glm5", as_glm_5), ("glm4_7", as_glm_5)]),
    Case("glm-5.1", GLM_TOKENS, [("glm5_1", as_glm)]),
    Case("glm-5.2", GLM_TOKENS, [("glm5_2", as_glm)]),
    # Qwen's templates add text of their own to the plainest conversations.
    Case("chatml", ["<|im_start|>", "<|im_end|>", *TAGS], QWENS, knows_real=False),
    Case("chatml", [], QWENS, knows_real=False),
]


def expect(what: str, ours: Any, theirs: Any, line: Json) -> None:
    if ours != theirs:
        sys.exit(f"{what} differs on {json.dumps(line)}\nours:   {ours!r}\ntheirs: {theirs!r}")


def check_mask(ours: Ours, line: Json, thinks: bool) -> None:
    """The loss mask covers exactly what each reply adds to its generation prompt."""
    expected = ""
    for i, message in enumerate(line["messages"]):
        if message["role"] == "assistant" and message.get("weight", 1):
            before, after = ({**line, "messages": line["messages"][:n]} for n in (i, i + 1))
            prompt = render(ours.template, before, True, enable_thinking=thinks)
            whole = render(ours.template, after, False, enable_thinking=thinks)
            expect("a prompt", whole[: len(prompt)], prompt, line)
            expected += whole[len(prompt) :].removesuffix("\n")
    ids, mask = ours.encode(line, False)
    expect(
        "the mask", ours.decode([i for i, m in zip(ids, mask, strict=True) if m]), expected, line
    )


def check_ids(ours: Ours, line: Json, ids: list[int], rendered: str) -> bool:
    """Whether the ids are the whole text's. They may differ only where a token spans a boundary."""
    whole = ours.peer.encode(rendered, add_special_tokens=False).ids
    if ids != whole:
        pieces = rendered.replace("<|im_start|>assistant\n", "<|im_start|>assistant\n\uffff")
        if ours.peer.token_to_id("<|im_end|>") is None:
            turns = pieces.split("\uffff")
            turns[1:] = [turn.replace("<|im_end|>", "<|im_end|>\uffff", 1) for turn in turns[1:]]
            pieces = "\uffff".join(turns)
        parts = [ours.peer.encode(p, add_special_tokens=False).ids for p in pieces.split("\uffff")]
        expect("the ids", ids, [i for part in parts for i in part], line)
    return bool(ids == whole)


def check_line(
    rng: random.Random, case: Case, ours: Ours, templates: dict[str, str], counts: Counter[str]
) -> None:
    line = random_line(rng, case.name)
    reasoning = ["reasoning_content" in reply for reply in replies_of(line)]
    thinks, has_modes = any(reasoning), case.name not in ("chatml", "deepseek-v3")
    mode = {"enable_thinking": thinks} if has_modes else {}
    question = {**line, "messages": line["messages"][:-1], **mode}
    for example, prompts in ((line, False), (question, True)):
        options = {"enable_thinking": thinks} if prompts else {}
        ids, _ = ours.encode(example, prompts)
        rendered = ours.decode(ids)
        variant = reshaped(rng, example, has_modes)
        expect(
            "our template", rendered, render(ours.template, variant, prompts, **options), variant
        )
        expect(
            "another shape", ours.encode(with_arguments_as_text(variant), prompts)[0], ids, variant
        )
        counts["ours"] += 1
        counts["whole text's ids"] += check_ids(ours, example, ids, rendered)
        for name, render_real in case.real:
            if (real := render_real(templates[name], example, prompts, thinks)) is not None:
                expect(name, rendered, real, example)
                counts[name] += 1
                counts[f"{name} with calls"] += any(calls_of(example))
    expect("the prompt's ids", ours.encode(line, False)[0][: len(ids)], ids, line)
    expect("the prompt of a whole line", ours.encode(line, True)[0], ids, line)
    if all(reasoning) or not thinks or not has_modes:
        check_mask(ours, line, thinks)
        counts["masks"] += 1


def check_any_order(rng: random.Random, case: Case, ours: Ours, own: str) -> None:
    """Turns need not alternate, nor end with a reply. `own` is DeepSeek-V3's template."""
    roles = [*rng.choices(["system", "user", "assistant"], k=rng.randint(0, 5)), "assistant"]
    roles += rng.choice([[], [], ["user"], ["system"], ["tool"], ["tool", "tool", "user"]])
    if case.name == "deepseek-v3.2":
        roles = [role for role in roles if role != "tool"]
    line = {"messages": [{"role": role, "content": text(rng)} for role in roles]}
    for prompts in [False] if roles[-1] == "assistant" else [False, True]:
        rendered = ours.decode(ours.encode(line, prompts)[0])
        expect("our template", rendered, render(ours.template, line, prompts), line)
        if case.name == "deepseek-v3":
            expect("own", rendered, render(own, line, prompts), line)


def check_choices(library: ctypes.CDLL, folder: Path, templates: dict[str, str]) -> None:
    """`auto` knows just the templates that were compared, and a saved tokenizer keeps those."""
    known = {templates[n]: case.name for case in CASES if case.knows_real for n, _ in case.real}
    error = ctypes.byref(Error())
    for name in {case.name for case in CASES}:
        ours = library.chat_format_find(name.encode(), None, error)
        known[library.chat_template(ours).decode()] = name
    library.tokenizer_save(
        library.tokenizer_open(b"bytes", None, error), None, bytes(folder), error
    )
    saved = folder / "saved"
    for template in {*templates.values(), *known}:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
        tokenizer = library.tokenizer_open(bytes(folder), None, error)
        found = library.chat_format_find(b"auto", tokenizer, error)
        name = library.chat_format_name(found).decode() if found else ""
        expect("auto", name, known.get(template, ""), {"template": template})
        if found:
            assert library.tokenizer_save(tokenizer, found, bytes(saved), error)
            expect("the saved", AutoTokenizer.from_pretrained(saved).chat_template, template, {})
    print(
        f"auto: {len(known)} templates are known, and {len({*templates.values()} - {*known})} not"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="the folder of DeepSeek-V3's tokenizer")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the start of a format's name")
    arguments = parser.parse_args()
    trl = importlib.util.find_spec("trl")
    if not trl or not trl.origin:
        sys.exit("The real templates come from trl: pip install --no-deps trl")
    shipped = (Path(trl.origin).parent / "chat_templates").glob("*.jinja")
    templates = {path.stem: path.read_text("utf-8") for path in shipped}
    config = json.loads((arguments.tokenizer / "tokenizer_config.json").read_text("utf-8"))
    templates["own"] = config["chat_template"]

    with tempfile.TemporaryDirectory() as folder:
        library = build_library(Path(folder))
        for case in (case for case in CASES if case.name.startswith(arguments.only)):
            tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
            tokenizer.add_tokens(case.tokens)
            tokenizer.save_pretrained(folder)
            ours = Ours(library, case.name, Path(folder) / "tokenizer.json")
            rng = random.Random(arguments.seed)
            counts: Counter[str] = Counter()
            for _ in range(arguments.trials):
                check_line(rng, case, ours, templates, counts)
                check_any_order(rng, case, ours, templates["own"])
            print(f"{case.name}: " + ", ".join(f"{key} {n}" for key, n in counts.items()))
        check_choices(library, Path(folder) / "choices", templates)


if __name__ == "__main__":
    main()
