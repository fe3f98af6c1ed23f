"""Compare Moxie's chat templates with transformers', on random conversations.

First run `cmake --build build --target chat_driver`. Needs transformers, and trl for its templates.
"""

import argparse
import copy
import datetime
import importlib.util
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from conversations import Conversations, Json
from tokenizers import Tokenizer
from transformers.utils import chat_template_utils

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests/io/jinja/cases.json"
SHIPPED = ["glm-5", "glm-5.1", "glm-5.2", "chatml", *(f"deepseek-v3{v}" for v in ("", ".1", ".2"))]
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOKEN = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Zg][A-Z_]+\]")
OPTIONS: Json = {
    "enable_thinking": [True, False],
    "thinking": [True, False],
    "reasoning_effort": ["low", "high"],
    "clear_thinking": [True, False],
    "preserve_thinking": [True, False],
}


class Driver:
    def __init__(self) -> None:
        program = ROOT / "build/tests/chat_driver"
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, **request: Any) -> Json:
        assert self.process.stdin
        assert self.process.stdout
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return dict(json.loads(self.process.stdout.readline()))


def render(template: str, messages: list[Json], **variables: Any) -> str | None:
    """What apply_chat_template() renders, or None if it fails."""
    try:
        result: Any = chat_template_utils.render_jinja_template(
            [messages], chat_template=template, **variables
        )
    except Exception:
        return None
    return str(result[0][0])


def with_string_arguments(messages: list[Json]) -> list[Json]:
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        arguments = call["function"]["arguments"]
        call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return messages


def with_null_content(messages: list[Json]) -> list[Json]:
    return [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]


def with_parts(messages: list[Json]) -> list[Json]:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def shapes_of(messages: list[Json]) -> list[list[Json]]:
    """The same messages, in the shapes that different templates need."""
    strings = with_string_arguments(messages)
    return [messages, strings, *map(with_null_content, (messages, strings)), with_parts(messages)]


def check_cases() -> None:
    """The expected texts of test_jinja are transformers'."""
    table = json.loads(CASES.read_text())
    for template, expected in table["cases"]:
        assert render(template, [], **table["variables"]) == expected, template
    print(f"{len(table['cases'])} cases of test_jinja agree with transformers")


def check_text(driver: Driver, template: str, count: int) -> int:
    """Both give the same text, or both fail. Returns how many texts were compared."""
    assert not (problem := driver.ask(template=template)), problem
    source, compared = Conversations(1, ("<think>", "</think>", "/no_think")), 0
    for _ in range(count):
        line, rng = source.line(), source.rng
        prompts = rng.random() < 0.5
        messages = rng.choices(shapes_of(line["messages"]), [6, 1, 1, 1, 2])[0]
        messages = messages[: len(messages) - prompts]
        variables = {key: rng.choice(all_) for key, all_ in OPTIONS.items() if rng.random() < 0.3}
        variables |= SPECIAL | {"tools": line.get("tools"), "add_generation_prompt": prompts}
        theirs = render(template, messages, **variables)
        aliased = chat_template_utils._alias_reasoning_fields(messages)
        ours = driver.ask(variables=variables | {"messages": aliased, "documents": None})
        assert ours.get("text") == theirs, (messages, variables, ours, theirs)
        compared += theirs is not None
    return compared


def write_tokenizer(folder: Path, template: str) -> Tokenizer:
    """A small tokenizer, in which whatever looks like a special token in the template is one."""
    tokenizer = Tokenizer.from_file(str(ROOT / "tests/fixtures/tokenizers/tokenizer.json"))
    exchange = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    text = template + (render(template, exchange, add_generation_prompt=True) or "")
    tokenizer.add_special_tokens(sorted({*TOKEN.findall(text), *SPECIAL.values()}))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(SPECIAL))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def learned_spans(encoded: Json) -> Iterator[tuple[list[int], list[int]]]:
    """The ids before each run of targets in its sample, and the ids of that run."""
    for first, end in itertools.pairwise([0, *encoded["ends"]]):
        for has_loss, run in itertools.groupby(range(first, end), encoded["mask"].__getitem__):
            places = list(run)
            if has_loss:
                yield encoded["ids"][first : places[0]], encoded["ids"][places[0] : places[-1] + 1]


def renderings(template: str, line: Json, index: int) -> Iterator[tuple[str | None, str | None]]:
    """The prompt for a reply and the text with that reply, in each shape and thinking mode."""
    switch = "enable_thinking" if "enable_thinking" in template else "thinking"
    for messages, thinks in itertools.product(shapes_of(line["messages"]), (False, True)):
        variables = SPECIAL | {"tools": line.get("tools"), switch: thinks}
        yield (
            render(template, messages[:index], add_generation_prompt=True, **variables),
            render(template, messages[: index + 1], **variables),
        )


def check_reply(reply: Json, learned: str, rests: list[str], stops: list[str]) -> None:
    """`rests` are what the reply adds to its prompt in each shape, if it only appends to it."""
    stop = next(filter(learned.endswith, stops))
    assert learned.count(stop) == 1, learned
    reasons = "reasoning_content" in reply or "</think>" in reply["content"]
    assert ("thus" in learned) >= reasons, learned
    assert all(call["function"]["name"] in learned for call in reply.get("tool_calls", []))
    if rests and all(("thus" in rest) >= reasons for rest in rests):
        assert any(rest.startswith(learned.removesuffix(stop)) for rest in rests), (learned, rests)


def check_samples(driver: Driver, template: str, count: int, folder: Path) -> Counter[str]:
    """Each reply is learned after the ids of its prompt. Counts the outcomes."""
    tokenizer = write_tokenizer(folder, template)
    opened = driver.ask(tokenizer=str(folder), chat="auto")
    assert "error" not in opened, opened
    source, outcomes = Conversations(2), Counter[str]()
    for _ in range(count):
        line = source.line()
        encoded = driver.ask(line=line)
        if "error" in encoded:
            outcomes[re.sub(r"(message|line) \d+: |;.*| \d+", "", encoded["error"])[:90]] += 1
            continue
        outcomes["one sample" if len(encoded["ends"]) == 1 else "several samples"] += 1
        replies = [i for i, m in enumerate(line["messages"]) if m["role"] == "assistant"]
        for index, (before, ids) in zip(replies, learned_spans(encoded), strict=True):
            text, learned = (tokenizer.decode(x, skip_special_tokens=False) for x in (before, ids))
            wholes = [w for p, w in renderings(template, line, index) if p == text and w]
            assert wholes, (line, index, text)
            assert tokenizer.encode(text, add_special_tokens=False).ids == before, text
            rests = [whole[len(text) :] for whole in wholes if whole.startswith(text)]
            check_reply(line["messages"][index], learned, rests, opened["stops"])
            served = driver.ask(
                line=line | {"messages": line["messages"][: index + 1]}, is_prompt=True
            )
            if not any("thus" in json.dumps(m) for m in line["messages"][index + 1 :]):
                assert served["ids"] == before, (line, index)
    return outcomes


def prepared(program: Path, folder: Path, *settings: str) -> tuple[bytes, bytes] | None:
    out = Path(tempfile.mkdtemp(dir=folder)) / "out"
    given = [f"data.path={folder}/lines.jsonl", f"data.tokenizer={folder}", "data.version=1"]
    given += [f"data.cache={out.parent}", "train.seq_len=16384", "model.vocab_size=4096"]
    done = subprocess.run(
        [program, "data", *given, *settings, f"--out={out}"], capture_output=True, check=False
    )
    if done.returncode:
        return None
    return out.with_suffix(".bin").read_bytes(), out.with_suffix(".mask").read_bytes()


def check_against_older(driver: Driver, older: Path, name: str, count: int, folder: Path) -> None:
    """With data.version=1, a shipped template gives the tokens and masks of an older build."""
    template = driver.ask(tokenizer="bytes", chat=name, is_version_1=True)["template"]
    source = Conversations(3, ("<think>", "</think>", *sorted(set(TOKEN.findall(template)))))
    lines = [source.line() for _ in range(count)]
    for line in lines:
        line["messages"] = source.rng.choice(shapes_of(line["messages"]))
        line["enable_thinking"] = source.rng.choice([None, None, None, True, False])
        for message in line["messages"]:
            if message["role"] == "assistant" and source.rng.random() < 0.2:
                message["weight"] = 0
        if source.rng.random() < 0.3:
            del line["messages"][source.rng.randrange(len(line["messages"]))]
    write_tokenizer(folder, "")
    refused = [line for line in lines if "error" in driver.ask(line=line)]
    for line in refused[:: len(refused) // 50 + 1]:
        (folder / "lines.jsonl").write_text(json.dumps(line))
        assert prepared(older, folder, f"data.chat={name}") is None, line
    lines = [line for line in lines if line not in refused]
    (folder / "lines.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for markers in (template, ""):
        write_tokenizer(folder, markers)
        results = [prepared(p, folder, f"data.chat={name}") for p in (older, ROOT / "build/moxie")]
        assert results[0], name
        assert results[0] == results[1], name
    print(f"{name}: {len(lines)} conversations have the same tokens and masks as in {older}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="*", type=Path, help="default: trl's and Moxie's")
    parser.add_argument("--count", type=int, default=100, help="conversations for each template")
    parser.add_argument("--older", type=Path, help="instead, compare with this build of moxie")
    arguments = parser.parse_args()
    driver, failed = Driver(), []
    templates = {path.stem: path.read_text() for path in arguments.templates}
    if not templates:
        trl = importlib.util.find_spec("trl")
        assert trl and trl.origin, "pip install --no-deps trl"
        paths = sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
        templates = {path.stem: path.read_text() for path in paths}
        templates |= {n: driver.ask(tokenizer="bytes", chat=n)["template"] for n in SHIPPED}
    today = mock.Mock(now=lambda: datetime.datetime(2026, 1, 1))
    with (
        tempfile.TemporaryDirectory() as work,
        mock.patch.object(chat_template_utils, "datetime", today),
    ):
        if arguments.older:
            for name in SHIPPED:
                check_against_older(driver, arguments.older, name, arguments.count, Path(work))
            return
        check_cases()
        for name, template in templates.items():
            try:
                texts = check_text(driver, template, arguments.count)
                outcomes = check_samples(driver, template, arguments.count // 2, Path(work))
                assert texts
                assert outcomes["one sample"]
                print(f"{name}: {texts} equal texts; {dict(outcomes.most_common())}")
            except AssertionError as error:
                failed.append(name)
                print(f"{name}: FAILED: {error}")
    print(f"{len(templates) - len(failed)} of {len(templates)} templates agree with transformers")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
