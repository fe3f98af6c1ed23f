#!/usr/bin/env bash
# Trains a small GLM-5.2 for about $DEMO_SECONDS seconds (default 60), and then generates text with it.
# The training data is the file $TEXT, or by default this repository's sources and manual.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
seconds=${DEMO_SECONDS:-60}
trial_steps=12

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$root/runs"

text=${TEXT:-}
if [ -z "$text" ]; then
    # Train on a copy, so that editing the repository does not change the data of a run.
    text=$(mktemp "$root/runs/demo-text-XXXX.txt")
    find "$root/src" "$root/docs" "$root/README.md" -type f ! -name '*.png' -print0 | sort -z | xargs -0 cat >"$text"
fi
train=("$root/build/moxie" train tiny "data.path=$text")

# Machines vary widely in speed, so time a few steps to find how many steps fit in $seconds.
"${train[@]}" train.steps=$trial_steps checkpoint.every=0 eval.sequences=0 "out=$work/trial" 2>"$work/log" || {
    status=$?
    cat "$work/log" >&2
    exit $status
}
steps=$(sed 's/.*"step_time_s": \([^,]*\),.*/\1/' "$work/trial/metrics.jsonl" | LC_ALL=C sort -g |
    LC_ALL=C awk -v seconds="$seconds" -v middle=$((trial_steps / 2)) \
        'NR == middle { print 10 * int(seconds / $1 / 10 + 1) }')

run=$(mktemp -d "$root/runs/demo-XXXX")
"${train[@]}" "train.steps=$steps" "eval.every=$((steps / 5))" "log.every=$((steps / 10))" "out=$run"

printf '\nWhat it learned, from: build/moxie generate %q --temperature 0.7 --max-tokens 120\n\n' "${run#"$root/"}"
"$root/build/moxie" generate "$run" --temperature 0.7 --max-tokens 120
