#!/usr/bin/env bash
# Runs the named tests in tests/services, or all of them. They are mostly idle, so they run in parallel.
set -euo pipefail
cd "$(dirname "$0")/.."

export MOXIE_PROGRAM=${MOXIE_PROGRAM:-$PWD/build/sanitize/emulated/moxie}
export OMP_WAIT_POLICY=passive
names=("$@")
[ $# -gt 0 ] || mapfile -t names < <(find tests/services -maxdepth 1 -name '*.sh' -executable -printf '%f\n' | sed 's/.sh$//' | sort)
mkdir -p build/services

declare -A process
for name in "${names[@]}"; do
    (time -p "tests/services/$name.sh") >"build/services/$name.log" 2>&1 </dev/null &
    process[$name]=$!
done

failed=()
for name in "${names[@]}"; do
    wait "${process[$name]}" || failed+=("$name")
    echo "---- $name"
    cat "build/services/$name.log"
done
[ ${#failed[@]} -eq 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
