"""Time a training step of Moxie and of transformers + PyTorch, in turn, on the same shapes.

Run it with a Python that has torch and transformers, on a machine that is otherwise idle.
"""

import argparse
import sys

from harness import (
    WORKLOADS,
    Run,
    Workload,
    measure_machine,
    median_seconds,
    print_heading,
    print_row,
    run_moxie,
)
from peer_setup import (
    CHOICES,
    PeerError,
    Setup,
    default_setup,
    fallbacks,
    fastest_setup,
    run_peer,
    versions,
)


def parse_setup(text: str) -> Setup:
    setup = default_setup(sys.executable)
    for key, _, value in (part.strip().partition("=") for part in text.split(",")):
        if value not in CHOICES.get(key, ()):
            known = ", ".join(f"{k}={'|'.join(values)}" for k, values in CHOICES.items())
            raise argparse.ArgumentTypeError(f"expected some of {known}; not '{key}={value}'")
        setup = setup.changed(key, value)
    return setup


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=positive, default=1, help="turns that the peer gets")
    parser.add_argument("--steps", type=positive, default=3, help="timed steps in a turn")
    search = parser.add_mutually_exclusive_group()
    search.add_argument(
        "--also", action="append", default=[], metavar="PYTHON", help="another release to try"
    )
    search.add_argument(
        "--peer", type=parse_setup, help="skip the search; e.g. precision=bf16,compile=yes"
    )
    return parser.parse_args()


def peer_turn(setups: list[Setup], workload: Workload, steps: int) -> list[Run]:
    """Uses the first set-up that runs, and drops those before it."""
    while setups:
        try:
            return [run_peer(setups[0], workload, steps)]
        except PeerError as error:
            print(
                f"{workload.name}: the peer failed with {setups.pop(0)}: {error}", file=sys.stderr
            )
    return []


def describe(runs: list[Run]) -> str:
    seconds = [s for run in runs for s in run.seconds]
    return f"{median_seconds(runs):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def compare(workload: Workload, setup: Setup, rounds: int, steps: int) -> list[str]:
    """Moxie has the first and the last turn, so that a drift in the machine's speed favours neither."""
    setups = fallbacks(setup)
    ours: list[Run] = []
    theirs: list[Run] = []
    peaks: list[float] = []
    for turn in range(rounds + 1):
        peaks.append(measure_machine()["bf16_flops_per_s"])
        ours.append(run_moxie(workload, steps))
        peaks.append(measure_machine()["bf16_flops_per_s"])
        if turn < rounds:
            theirs += peer_turn(setups, workload, steps)

    step = ours[0].steps[0]
    flops = step["model_tflops_per_device"] * 1e12 * step["step_time_s"]
    memory = max(run.resident_bytes for run in ours)
    share = f"{flops / median_seconds(ours) / max(peaks):.0%} of {max(peaks) / 1e9:.0f}"
    if not theirs:
        return [
            workload.name,
            describe(ours),
            "failed",
            "",
            share,
            "",
            f"{memory / 1e9:.2f} GB",
            "",
        ]
    their_memory = max(run.resident_bytes for run in theirs)
    return [
        workload.name,
        describe(ours),
        describe(theirs) + ("" if setups[:1] == [setup] else ", by a fallback"),
        f"{median_seconds(theirs) / median_seconds(ours):.2f}x",
        share,
        f"{flops / median_seconds(theirs) / max(peaks):.0%}",
        f"{memory / 1e9:.2f} GB",
        f"{memory / their_memory:.2f}x",
    ]


def main() -> None:
    args = parse_arguments()
    pythons = [sys.executable, *args.also]
    for python in pythons:
        versions(python)
    machine = measure_machine()
    print(
        f"machine: {machine['kernels']} kernels on {machine['threads']} threads, "
        f"{machine['bf16_flops_per_s'] / 1e9:.0f} GFLOP/s in BF16, "
        f"{machine['memory_bytes_per_s'] / 1e9:.1f} GB/s",
        flush=True,
    )
    setup = args.peer or fastest_setup(pythons, WORKLOADS["mini"])
    print(f"peer: {setup} ({versions(setup.python)})")
    print_heading(
        "Workload",
        "Moxie's step",
        "Peer's step",
        "Speed",
        "Share of peak GFLOP/s",
        "Peer's share",
        "Memory",
        "Of the peer's",
    )
    for name in args.workloads:
        print_row(compare(WORKLOADS[name], setup, args.rounds, args.steps))


if __name__ == "__main__":
    main()
