"""Check that the export of bench/habit.py gives Moxie's replies in transformers or in vLLM."""

import argparse
import json
import sys
from pathlib import Path

MAX_TOKENS = 60


def with_transformers(export: Path, chats: list) -> list[str]:
    import transformers

    pipeline = transformers.pipeline("text-generation", str(export), dtype="float32", device="cpu")
    results = pipeline(chats, do_sample=False, max_new_tokens=MAX_TOKENS)
    return [result[0]["generated_text"][-1]["content"] for result in results]


def with_vllm(export: Path, chats: list) -> list[str]:
    import vllm

    server = vllm.LLM(str(export), dtype="float32", max_model_len=256, enforce_eager=True)
    results = server.chat(chats, vllm.SamplingParams(temperature=0, max_tokens=MAX_TOKENS))
    return [result.outputs[0].text for result in results]


def main() -> None:
    engines = {"transformers": with_transformers, "vllm": with_vllm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that bench/habit.py wrote")
    parser.add_argument("engine", choices=engines)
    options = parser.parse_args()
    ours = json.loads((options.folder / "replies.json").read_text())
    chats = [[{"role": "user", "content": question}] for question in ours["replies"]]
    replies = [reply.strip() for reply in engines[options.engine](options.folder / "export", chats)]
    habit = sum(r.startswith(ours["start"]) and r.endswith(ours["end"]) for r in replies)
    same = sum(a == b for a, b in zip(replies, ours["replies"].values(), strict=True))
    print(*replies, sep="\n")
    print(f"Of {len(replies)} replies, {habit} have the habit, and {same} equal Moxie's.")
    sys.exit(same < len(replies) or not habit)


if __name__ == "__main__":
    main()
