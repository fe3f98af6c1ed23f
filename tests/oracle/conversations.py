"""Seeded random conversations, with tools, reasoning and unusual Unicode."""

import random
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]

WORDS = [
    *["the", "Weather", "in", "Paris", "3.14", "12345", "it's", "f(x) {", "}", "a<b", "[1]", "."],
    *["北京", "天气", "é", "ß", "😀", '"', "\\", "/", "{{ x }}", "%s", "&", "\0", "\x1f", "\x7f"],
    *[" ", " ", " ", "  ", "\n", "\n\n", "\t", "\r\n", "\u3000", "\u00a0", "\u200b", "\x85"],
]
KINDS = ["string", "integer", "number", "boolean", "array", "object"]


class Conversations:
    def __init__(self, seed: int, more_words: tuple[str, ...] = ()) -> None:
        self.rng = random.Random(seed)
        self.words = [*WORDS, *more_words]

    def text(self, least: int = 0) -> str:
        return "".join(self.rng.choices(self.words, k=self.rng.randint(least, 10)))

    def value(self, depth: int = 0) -> Any:
        rng = self.rng
        makers: list[Callable[[], Any]] = [
            self.text,
            lambda: rng.choice([None, True, False, 0, -7, 2**53 + 1, 0.1, -0.0, 1e16, 1e-4, 1e15]),
            lambda: round(rng.uniform(-9, 9), rng.randint(0, 17)) * 10.0 ** rng.randint(-20, 20),
            lambda: [self.value(depth + 1) for _ in range(rng.randint(0, 3))],
            lambda: self.mapping(self.value, depth + 1),
        ]
        return rng.choice(makers[: 5 if depth < 2 else 3])()

    def mapping(self, make: Callable[[int], Any], depth: int = 0) -> Json:
        keys = ["city", "Zone", "items", "type", "é" + self.text().replace("\0", "")]
        return {key: make(depth) for key in self.rng.sample(keys, self.rng.randint(0, 3))}

    def schema(self, depth: int, kind: str = "") -> Json:
        kind = kind or self.rng.choice(KINDS[: 6 if depth < 2 else 4])
        schema: Json = {"type": kind}
        if self.rng.random() < 0.7:
            schema["description"] = self.text()
        if kind == "string" and self.rng.random() < 0.3:
            schema |= {"enum": ["a", self.text()], "default": "a"}
        if kind == "array":
            schema["items"] = self.schema(depth + 1)
        if kind == "object":
            schema["properties"] = self.mapping(self.schema, depth + 1)
            schema["required"] = list(schema["properties"])[:1]
        return schema

    def tool(self, name: str) -> Json:
        extra = self.rng.choice([{}, {}, {"strict": True}, {"defer_loading": name != "look"}])
        function = {"name": name, "description": self.text(), **extra}
        return {"type": "function", "function": function | {"parameters": self.schema(0, "object")}}

    def reply(self, calls: int, reasons: bool) -> Json:
        reply: Json = {"role": "assistant", "content": self.text()}
        if reasons:
            reasoning = self.text() + "thus" + self.text()
            if self.rng.random() < 0.25:
                reply["content"] = f"<think>\n{reasoning}\n</think>\n\n{reply['content']}"
            else:
                reply["reasoning_content"] = reasoning
        if calls and "</think>" not in reply["content"] and self.rng.random() < 0.7:
            reply["content"] = ""
        for _ in range(calls):
            name = self.rng.choice(["look", "天气"])
            function = {"name": name, "arguments": self.mapping(self.value)}
            call = {"id": f"c{self.rng.randrange(10**8):08}", "type": "function"}
            reply.setdefault("tool_calls", []).append(call | {"function": function})
        return reply

    def line(self) -> Json:
        """A conversation that ends with a reply. Many use only some of the features."""
        rng = self.rng
        reasoning, calling = rng.choice([0, 0, 0.5, 1]), rng.random() < 0.5
        systems = rng.choice([0, 0, 0, 1, 1, 1, 1, 2])
        messages = [{"role": "system", "content": self.text(1)} for _ in range(systems)]
        for _ in range(rng.randint(1, 3)):
            messages.append({"role": "user", "content": self.text(1)})
            if rng.random() < 0.03:
                messages.append({"role": "system", "content": self.text(1)})
            for calls in [*rng.choices([1, 1, 2, 2, 3], k=calling * rng.randint(0, 2)), 0]:
                messages.append(reply := self.reply(calls, rng.random() < reasoning))
                for call in rng.sample(reply.get("tool_calls", []), calls):
                    link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
                    messages.append({"role": "tool", "content": self.text(1), **link})
        ends = [i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"]
        line: Json = {"messages": messages[: rng.choice([*ends, ends[-1], ends[-1]])]}
        if calling and rng.random() < 0.7:
            line["tools"] = [self.tool(name) for name in ["look", "天气"][: rng.randint(1, 2)]]
        return line
