#!/usr/bin/env bash
# Unpacks Apache Arrow's C++ libraries and headers, with which Moxie reads Parquet, into build/arrow.
# Debian 12 and Ubuntu 24.04 have no Parquet library, so these come from Arrow's own Python package.
# They do not use Python, and pip installs nothing. pip's cache keeps the download for other builds.
set -euo pipefail
cd "$(dirname "$0")/.."

version=27.0.0
checksums=(
    b7c4215d1230d7af4f53c88010bd94a30d91c5b6fc75b4e2dbc49dd366e9fd69 # x86_64
    445cf09ebd76cd75afa74d1950ad77b6cd74b3be6a0daa8eb454a186d0989001 # aarch64
)
folder=build/arrow

mkdir -p build
exec 9<"$0" && flock 9 # several builds may be configured at once
[ "$(cat $folder/version 2>/dev/null)" != $version ] || exit 0

command -v "${CXX:-c++}" >/dev/null || scripts/setup.sh :g++
python3 -m pip --version >/dev/null 2>&1 || scripts/setup.sh :python3-pip
work=$(mktemp -d build/arrow.XXXXXX)
trap 'rm -rf "$work"' EXIT
echo "Downloading Apache Arrow $version into $folder, for reading Parquet files" >&2
echo "pyarrow==$version ${checksums[*]/#/--hash=sha256:}" >"$work/requirements.txt"
python3 -m pip download --quiet --disable-pip-version-check --retries 1 --timeout 15 --no-deps --only-binary :all: \
    --python-version 3.12 --platform "manylinux_2_28_$(uname -m)" --dest "$work" --requirement "$work/requirements.txt"
python3 -m zipfile --extract "$work"/*.whl "$work/wheel"

mkdir "$work/arrow"
mv "$work"/wheel/pyarrow/{include,libarrow.so.*,libparquet.so.*} "$work"/wheel/*.dist-info/licenses "$work/arrow"
echo $version >"$work/arrow/version"
rm -rf $folder
mv "$work/arrow" $folder
