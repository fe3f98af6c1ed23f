#!/usr/bin/env bash
# Writes a verification card for each recipe given (default: glm-5.2-laptop) to $CARDS (default: cards/).
# Run it on an idle machine, with a build of a clean commit. $PYTHON needs torch and transformers.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
cards=${CARDS:-$root/cards}
moxie=$root/build/moxie
[ $# -gt 0 ] || set -- glm-5.2-laptop

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$cards"

for recipe; do
    name=$(basename "$recipe" .yaml)
    if [ -e "$cards/$name" ] && [ ! -f "$cards/$name/card.yaml" ]; then
        echo "$cards/$name is not a card; move it, or set CARDS to another folder" >&2
        exit 2
    fi
    reference=$work/transformers.safetensors
    oracle=$("${PYTHON:-python3}" "$root/tests/oracle/card_reference.py" "$recipe" --out "$reference")
    summary="The shipped recipe $name, on a CPU. The reference logits are those of $oracle"
    summary+=" in FP32, with ties in top-k going to the earliest key."
    "$moxie" verify "$recipe" --reference "$reference" --summary "$summary" --out "$work/$name"
    "$moxie" verify check "$work/$name"
    # A regression is not an error here, since the earlier card may come from another machine.
    [ ! -e "$cards/$name" ] || "$moxie" verify compare "$cards/$name" "$work/$name" || true
    rm -rf "${cards:?}/$name"
    mv "$work/$name" "$cards/$name"
    echo "Wrote $cards/$name"
done
