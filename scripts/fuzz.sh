#!/usr/bin/env bash
# fuzz.sh [READER ...]: runs libFuzzer on each named file reader (by default, all of them) for
# $FUZZ_SECONDS seconds (default 600). The corpus is kept in build/fuzz/corpus, and inputs that make
# a reader fail are saved in build/fuzz/found.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(clang:clang zstd:zstd)
compgen -G '/usr/lib/llvm-*/lib/clang/*/lib/linux/libclang_rt.fuzzer-*' >/dev/null || packages+=(:libclang-rt-dev :libomp-dev)
scripts/setup.sh "${packages[@]}"
scripts/configure.sh fuzz build/fuzz
cmake --build build/fuzz --target fuzzer -j "$(nproc)" >/dev/null
tests/fuzz/seeds.sh build/fuzz/corpus build/moxie

# Work in memory if possible: the fuzzer unpacks each input into files, and training calls fsync().
[ ! -w /dev/shm ] || export TMPDIR=/dev/shm
TMPDIR=$(mktemp -d)
export TMPDIR OMP_NUM_THREADS=1
trap 'rm -rf "$TMPDIR"' EXIT

out=$PWD/build/fuzz
mkdir -p "$out/found"
[ $# -gt 0 ] || { cd "$out/corpus" && set -- *; }
failed=()
for reader; do
    if MOXIE_READER=$reader "$out/tests/fuzzer" -max_total_time="${FUZZ_SECONDS:-600}" -timeout=10 -rss_limit_mb=2048 \
        -artifact_prefix="$out/found/$reader-" "$out/corpus/$reader" >"$out/$reader.log" 2>&1; then
        echo "$reader: $(tail -n 1 "$out/$reader.log")"
    else
        failed+=("$reader")
        echo "$reader: FAILED; see $out/$reader.log"
    fi
done
[ ${#failed[@]} -eq 0 ]
