#!/usr/bin/env bash
# test-kernels.sh [CTEST_FLAG ...]: runs the numerical tests, which must have been built, on each
# CPU kernel set in $KERNELS with each seed in $SEEDS. The defaults are every kernel set that this
# processor supports, and the tests' usual seed.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ -z "${KERNELS:-}" ]; then # the error for an invalid train.backend lists the supported kernel sets
    KERNELS=$({ build/moxie machine train.backend=none 2>&1 || true; } | sed -n 's/.*auto|\(.*\)|ref.*/\1/p' | tr '|' ' ')
    [ -n "$KERNELS" ] || { echo "test-kernels: build/moxie did not list its kernels" >&2; exit 1; }
fi
read -ra sets <<<"$KERNELS"
read -rd '' -a seeds <<<"${SEEDS:-}" || true # SEEDS may have several lines, such as seq's output
[ ${#seeds[@]} -gt 0 ] || seeds=("${MOXIE_TEST_SEED:-}")

failed=()
for kernels in "${sets[@]}"; do
    for seed in "${seeds[@]}"; do
        variables=(MOXIE_TEST_KERNELS="$kernels" MOXIE_TEST_SEED="$seed")
        echo "== ${variables[*]}"
        env "${variables[@]}" ctest --test-dir build --output-on-failure --no-tests=error -L numerical "$@" ||
            failed+=("${variables[*]}")
    done
done
[ ${#failed[@]} -eq 0 ] || { printf 'test-kernels: failed with %s\n' "${failed[@]}" >&2; exit 1; }
