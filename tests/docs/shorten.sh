#!/usr/bin/env bash
# `moxie` for the examples: a run stops after two short steps, a card takes few, and no job is submitted.
words=" $* " further=()
case $1 in
train) further=(train.stop_after=2 train.seq_len=128) ;;
launch)
    further=(train.stop_after=2)
    [[ $words != *" --target "* || $words == *" --out "* || $words == *" --dry-run "* ]] || further+=(--dry-run)
    ;;
verify) [[ $words != *" --out "* || $words == *" --only "* ]] || further=(train.seq_len=128 --steps 4 --only "round_trip,resume") ;;
esac
exec "$ROOT/build/moxie" "$@" "${further[@]}"
