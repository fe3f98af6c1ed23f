#!/usr/bin/env bash
# Trains on a small file system that fills up and is made read-only, in namespaces of its own.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ "${1:-}" != --inside ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    timeout 300 unshare --map-root-user --mount --pid --fork --kill-child tests/services/full_disk.sh --inside "$work"
    exit
fi

moxie=$PWD/build/moxie
train=("$moxie" train "$PWD/tests/fuzz/least.yaml" train.steps=1e6 checkpoint.every=20 checkpoint.keep=1
    checkpoint.background=true log.tensorboard=true)
cd "$2"
mkdir disk
mount -t tmpfs -o size=64m none disk

fail() {
    echo "full_disk: $1" >&2
    tail -n 8 log >&2
    exit 1
}
expect() { # status, text, command
    local status=0
    "${@:3}" >log 2>&1 || status=$?
    if [ $status -ne "$1" ] || ! grep -q -- "$2" log; then fail "expected status $1 and '$2', but got $status"; fi
}
await() { # text
    until grep -q -- "$1" log; do
        kill -0 $job || fail "it ended before '$1'"
        sleep 0.01
    done
}
fill() { cat /dev/zero >>disk/filler 2>/dev/null || true; }
saved() { find disk/run -name manifest.json | sort | tail -n 1 | sed 's/.*step-0*//; s,/.*,,'; }
losses() { sed 's/.*"step": \([0-9]*\), "loss": \([^,]*\),.*/\1 \2/' "$1/metrics.jsonl"; }

echo "A run outlasts a disk that is full for a while:"
expect 0 "(saved)" "${train[@]}" out=disk/run train.stop_after=20
"${train[@]}" out=disk/run checkpoint.keep=0 >log 2>&1 &
job=$!
await "step 30/"
until grep -q "keeping the metrics in memory" log; do
    kill -0 $job || fail "it ended on a full disk"
    fill
done
await "going on without a checkpoint.*No space left"
rm disk/filler
kill -TERM $job
wait $job || [ $? -eq 143 ] || fail "it did not stop in good order"
last=$(saved)
grep -q "stopped after step $last (saved)" log || fail "its last step was not saved"

echo "A start or an export on a full disk changes nothing:"
fill
before=$(find disk/run -type f -exec cksum {} + | sort)
expect 1 "No space left" "${train[@]}" out=disk/run train.stop_after=$((last + 1))
expect 1 "No space left" "$moxie" export disk/run disk/model
[ ! -e disk/model ] || fail "a part of the export is left"
rm disk/filler

echo "A read-only run is refused, and can still be read:"
mount -o remount,ro,bind disk
expect 2 "Read-only file system" "${train[@]}" out=disk/run
expect 2 "Read-only file system" "${train[@]}" out=disk/other
expect 0 "" "$moxie" export disk/run model
expect 0 "" "$moxie" generate disk/run --prompt a --max-tokens 2
expect 0 "" "$moxie" report disk/run --out report.html
[ "$before" = "$(find disk/run -type f -exec cksum {} + | sort)" ] || fail "the run has changed"
mount -o remount,rw,bind disk

echo "It then ends as a run that met none of this:"
expect 0 "checkpoint of step $last" "${train[@]}" out=disk/run train.stop_after=$((last + 1))
expect 0 "(saved)" "${train[@]}" out=whole train.stop_after=$((last + 1)) checkpoint.every=1e6
cmp <(losses disk/run) <(losses whole) || fail "the losses differ"
cmp {disk/run,whole}/checkpoints/"$(printf step-%012d $((last + 1)))"/rank-00000.safetensors || fail "the weights differ"
echo "$((last + 1)) steps are the same."

echo "With space for two checkpoints, a run that would keep three goes on saving:"
mkdir small
mount -t tmpfs -o size=64m none small
large=("${train[@]}" out=small/run model.hidden_size=256 train.steps=100 checkpoint.every=10 checkpoint.keep=3)
expect 0 "(saved)" "${large[@]}" train.stop_after=10
mount -o remount,size=$(($(du -sk small/run/checkpoints | cut -f 1) * 5 / 2))k small
expect 0 "finished step 100.*(saved)" "${large[@]}"
! grep -q "going on without" log || fail "a save was lost"
kept=$(find small/run -name manifest.json | sort | sed 's/.*step-0*//; s,/.*,,' | xargs)
[ "$kept" = "90 100" ] || fail "it kept steps $kept"
