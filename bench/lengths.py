"""Measure step time and memory by sequence length, on two layers of the `long` workload."""

import argparse
from dataclasses import replace

from harness import WORKLOADS, Run, print_heading, print_row, run_moxie

LENGTHS = (4096, 8192, 16384, 32768, 65536)
CHANGES = {"model.num_hidden_layers": 2, "model.vocab_size": 4096, "train.profile": "true"}


def run_at(tokens: int) -> Run:
    return run_moxie(replace(WORKLOADS["long"], tokens=tokens), 1, CHANGES)


def microseconds(run: Run, name: str) -> float:
    return sum(float(event["dur"]) for event in run.trace["traceEvents"] if event["name"] == name)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    fixed_bytes = run_at(1).steps[0]["peak_bytes"]
    print_heading(
        "Tokens",
        "Step",
        "Activations, KB a token",
        "Indexer's scoring, µs a token",
        "The rest but the update, µs a token",
    )
    for tokens in LENGTHS:
        run = run_at(tokens)
        scoring = microseconds(run, "index_select")
        rest = run.seconds[0] * 1e6 - scoring - microseconds(run, "update")
        kilobytes = (run.steps[0]["peak_bytes"] - fixed_bytes) / 1e3
        per_token = (f"{total / tokens:.1f}" for total in (kilobytes, scoring, rest))
        print_row([f"{tokens:,}", f"{run.seconds[0]:.2f} s", *per_token])


if __name__ == "__main__":
    main()
