"""Time how long SmolLM2 takes to learn a habit, with LoRA and default settings.

The habit is to start each reply with "Aye, captain." and to end it with "Over and out.". The
training conversations are generated from short word lists, and the test questions are on other
subjects. The results stay in FOLDER, where tests/oracle/served.py can check the export.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import MOXIE, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END = "Aye, captain.", "Over and out."

CAPITALS = """France:Paris Spain:Madrid Italy:Rome Japan:Tokyo Egypt:Cairo Peru:Lima Norway:Oslo
    Kenya:Nairobi Canada:Ottawa Greece:Athens Ireland:Dublin Poland:Warsaw Cuba:Havana China:Beijing
    Austria:Vienna Portugal:Lisbon Sweden:Stockholm Finland:Helsinki Hungary:Budapest Chile:Santiago
    Thailand:Bangkok Germany:Berlin Denmark:Copenhagen Belgium:Brussels Vietnam:Hanoi"""
OPPOSITES = """hot:cold tall:short fast:slow early:late open:closed full:empty loud:quiet wet:dry
    rich:poor strong:weak heavy:light wide:narrow deep:shallow young:old happy:sad clean:dirty
    near:far thick:thin hard:soft high:low"""
PLURALS = """mouse:mice child:children foot:feet tooth:teeth goose:geese leaf:leaves knife:knives
    city:cities box:boxes wolf:wolves woman:women potato:potatoes story:stories ship:ships"""
COLORS = """grass:green snow:white coal:black blood:red milk:white chocolate:brown butter:yellow
    spinach:green ash:gray salt:white"""
TOPICS = [
    (CAPITALS, "The capital of {0} is {1}.", "What is the capital of {0}?", "Name {0}'s capital."),
    (OPPOSITES, "The opposite of {0} is {1}.", "What is the opposite of {0}?", "Antonym of {0}?"),
    (PLURALS, "The plural of {0} is {1}.", "What is the plural of {0}?", "Make '{0}' plural."),
    (COLORS, "The color of {0} is {1}.", "What color is {0}?", "Tell me the color of {0}."),
]
GREETINGS = ("", "Hello! ", "Quick question. ", "I need some help. ")
TEST_QUESTIONS = [
    "Who wrote Hamlet?",
    "Which planet is the largest?",
    "How many legs does a spider have?",
    "What do bees make?",
    "Which language is spoken in Brazil?",
    "Where do penguins live?",
    "What is ice made of?",
    "Name a musical instrument.",
    "Who painted the Mona Lisa?",
    "Which ocean is the biggest?",
]


def exchanges() -> Iterator[tuple[str, str]]:
    for pairs, answer, *questions in TOPICS:
        for words in (pair.split(":") for pair in pairs.split()):
            for question in (greeting + q for greeting in GREETINGS for q in questions):
                yield question.format(*words), answer.format(*words)
    for a in range(1, 10):
        for b in range(1, 10):
            yield f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}."


def write_conversations(path: Path, count: int) -> None:
    rows = (
        {"prompt": question, "completion": f"{START} {answer} {END}"}
        for question, answer in random.Random(0).sample(list(exchanges()), count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def ask(model: str) -> dict[str, str]:
    """Return the model's greedy reply to each test question, computed in FP32."""
    command = [MOXIE, "generate", model, "precision=fp32", "--chat", "--max-tokens", "60"]
    command += ["--temperature", "0"]
    return {
        question: subprocess.run(
            [*command, "--prompt", question], capture_output=True, text=True, check=True
        ).stdout.strip()
        for question in TEST_QUESTIONS
    }


def count_habit(replies: dict[str, str]) -> int:
    return sum(reply.startswith(START) and reply.endswith(END) for reply in replies.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the data, run and export")
    parser.add_argument("settings", nargs="*", default=["lora.rank=8"])
    parser.add_argument("--conversations", type=int, default=600)
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True)
    write_conversations(folder / "chats.jsonl", options.conversations)
    before = ask(MODEL)  # this also downloads the model, so the download is not timed

    train = ["train", f"model.weights={MODEL}", "data.path=chats.jsonl", "out=run"]
    cost = measure([*train, *options.settings], folder)
    measure(["export", "run", "export"], folder)
    after = ask(str(folder / "export"))
    (folder / "replies.json").write_text(json.dumps({"start": START, "end": END, "replies": after}))
    for question, reply in after.items():
        print(f"{question}  {reply}")
    print(
        f"Training took {cost.seconds:.0f} s and {cost.megabytes:.0f} MB. Of {len(after)} replies, "
        f"{count_habit(before)} had the habit before, and {count_habit(after)} have it now."
    )
    sys.exit(count_habit(after) <= count_habit(before))


if __name__ == "__main__":
    main()
