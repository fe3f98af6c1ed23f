#!/usr/bin/env bash
# Installs the missing system packages, and prints their names. An argument COMMAND:PACKAGE also
# installs PACKAGE if COMMAND is missing. An argument :PACKAGE always installs PACKAGE.
set -euo pipefail

missing=()
need_command() { command -v "$1" >/dev/null || missing+=("$2"); }
need_library() { pkg-config --exists "$1" 2>/dev/null || missing+=("$2"); }

need_command "${CC:-cc}" gcc
echo '#include <stdio.h>' | "${CC:-cc}" -E - >/dev/null 2>&1 || missing+=(libc6-dev)
need_command cmake cmake
need_command pkg-config pkg-config
need_library yaml-0.1 libyaml-dev
need_library jansson libjansson-dev
need_library libxxhash libxxhash-dev
need_library libpcre2-8 libpcre2-dev
need_library zlib zlib1g-dev
need_library libzstd libzstd-dev
need_library nettle nettle-dev
need_library libutf8proc libutf8proc-dev
need_library libcurl libcurl4-openssl-dev
echo '#include <csv.h>' | "${CC:-cc}" -E - >/dev/null 2>&1 || missing+=(libcsv-dev)
need_library cmocka libcmocka-dev
for pair in "$@"; do need_command "${pair%%:*}" "${pair#*:}"; done
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=()
[ "$(id -u)" -eq 0 ] || as_root=(sudo)
if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]:-true}" >/dev/null; then
    echo "Moxie needs these packages (Debian's names), and cannot install them here: ${missing[*]}" >&2
    exit 1
fi
exec 9<"$0" && flock 9 # apt-get would fail if another copy of this script were running it
echo "Installing missing system packages with apt-get: ${missing[*]}" >&2
# One unreachable package source should not stop us if the others have what we need.
"${as_root[@]}" apt-get update -qq || true
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
