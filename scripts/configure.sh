#!/usr/bin/env bash
# configure.sh PRESET FOLDER [CMAKE_FLAG ...]: configures the build in FOLDER. It does nothing if
# FOLDER is already configured, no flags are given, and setup.sh, the presets and mpicc's path are
# unchanged. A build notices by itself when fetch-arrow.sh has added Apache Arrow.
set -euo pipefail
cd "$(dirname "$0")/.."

preset=$1 folder=$2
shift 2
scripts/fetch-arrow.sh || echo "Apache Arrow is missing, so this build will not read Parquet. The next make tries again." >&2
state="$(cat scripts/setup.sh CMakePresets.json | cksum) $(command -v mpicc || true)"
if [ $# -gt 0 ] || [ ! -e "$folder/Makefile" ] || [ "$state" != "$(cat "$folder/configured" 2>/dev/null)" ]; then
    scripts/setup.sh
    cmake --preset "$preset" -G "Unix Makefiles" "$@"
    echo "$state" >"$folder/configured"
fi
