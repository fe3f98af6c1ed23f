#!/usr/bin/env bash
# Installs the build, and unpacks its Debian package, outside the checkout. Then tests both copies as
# a user would. Given the argument PREFIX, it tests only the existing installation there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh" man:man-db zsh:zsh fish:fish
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export XDG_CACHE_HOME=$work/cache XDG_CONFIG_HOME=$work/config XDG_DATA_HOME=$work/data

expect() { # TEXT COMMAND...: fails unless COMMAND succeeds and prints TEXT
    local output
    if ! output=$("${@:2}" 2>&1) || [[ $output != *"$1"* ]]; then
        printf 'expected "%s" from: %s\n%s\n' "$1" "${*:2}" "$output" >&2
        exit 1
    fi
}

complete_in_bash() { # SCRIPT LINE: prints the completions that SCRIPT offers for LINE
    # shellcheck disable=SC2016 # the inner shell expands these variables
    bash -c '. "$1"; compopt() { :; }; COMP_LINE=$2 COMP_POINT=${#2}; _moxie moxie; echo "${COMPREPLY[*]}"' bash "$@"
}

complete_in_zsh() { # SCRIPT WORD...: prints the completions that SCRIPT offers after the words
    # shellcheck disable=SC2016
    zsh -fc 'compadd() { print -r -- "$@"; }; compset() { :; }; _files() { :; }; words=("${@:2}") CURRENT=$#words; . "$1"' zsh "$@"
}

check_prefix() (
    local share=$1/share examples=$1/share/doc/moxie/examples library
    library=$(dirname "$(find "$1"/lib* -name libmoxie.so)")
    export PATH=$1/bin:$PATH PKG_CONFIG_PATH=$library/pkgconfig
    cd "$(mktemp -d -p "$work")"
    [ "$(command -v moxie)" = "$1/bin/moxie" ]

    expect "finished step 2" moxie train tiny "data.path=$share/doc/moxie/README.md" train.steps=2
    expect "finished step 1" moxie train "$share/moxie/recipes/tiny.yaml" data.mock=true train.steps=1 out=copy \
        "model.config=glm-5.2-tiny"
    expect "valid; 10 verified" moxie verify check "$share/doc/moxie/cards/glm-5.2-laptop"

    # shellcheck disable=SC2046 # pkg-config's output must be split into words
    "${CC:-cc}" -std=c99 -Wall -Werror "$examples/train.c" $(pkg-config --cflags --libs moxie) -o train
    LD_LIBRARY_PATH=$library expect "step 2: loss" ./train tiny data.mock=true train.steps=2 out=example
    cmake -S "$examples" -B by-cmake "-DCMAKE_PREFIX_PATH=$1" >/dev/null
    cmake --build by-cmake >/dev/null
    expect "step 3: loss" by-cmake/train tiny data.mock=true train.steps=3 out=example
    if [ -d "$1/lib/moxie" ]; then # the program and the library must each find the Parquet reader
        local rows=data.path=$root/tests/fixtures/rows/documents.zstd.parquet
        expect "documents" moxie data "$rows" train.seq_len=4 data.validation=0 data.cache=by-program
        expect "step 1: loss" by-cmake/train tiny "$rows" train.seq_len=4 data.validation=0 train.steps=1 out=parquet
    fi
    if nm -D --defined-only "$library/libmoxie.so" | grep -v ' moxie_'; then exit 1; fi

    MANWIDTH=120 man --warnings -M "$share/man" moxie >page 2>warnings
    expect "train.global_batch" cat page
    if grep . warnings; then exit 1; fi
    expect "full" complete_in_bash "$share/bash-completion/completions/moxie" "moxie train tiny train.recompute=f"
    expect "gb200 gb300" complete_in_bash "$share/bash-completion/completions/moxie" "moxie plan --hardware gb"
    expect " example" complete_in_bash "$share/bash-completion/completions/moxie" "moxie generate e"
    expect "kimi-k2" complete_in_bash "$share/bash-completion/completions/moxie" "moxie proxy kim"
    expect "--dry-run" complete_in_zsh "$share/zsh/site-functions/_moxie" moxie launch --d
    expect "glm-5.2-laptop" fish --no-config -c "source $share/fish/vendor_completions.d/moxie.fish; complete -C 'moxie train glm'"
    echo "$1 works."
)

if [ $# -gt 0 ]; then
    check_prefix "$1"
    exit
fi
cmake --install "$root/build" --prefix "$work/first" >/dev/null
mv "$work/first" "$work/moved"
check_prefix "$work/moved"
dpkg-deb --extract "$root"/build/package/moxie_*.deb "$work/package"
check_prefix "$work/package/usr"
