#!/usr/bin/env bash
# Cross-compiles for 64-bit Arm, and runs the kernels' tests under QEMU. It needs Debian's package
# sources, from which it unpacks the Arm libraries into build/arm.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu qemu-aarch64:qemu-user
[ -e /usr/aarch64-linux-gnu/include/stdio.h ] || scripts/setup.sh :libc6-dev-arm64-cross

root=$PWD/build/arm/root
if [ ! -e "$root/usr/include/csv.h" ]; then
    rm -rf "$root"
    state=$PWD/build/arm/apt
    mkdir -p "$state/lists/partial"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$state" -o Dir::State::status=/dev/null -o Dir::Cache="$state")
    "${apt[@]}" update || true
    (cd "$state" && "${apt[@]}" download libyaml-{dev,0-2} libjansson{-dev,4} libxxhash{-dev,0} libcmocka{-dev,0} libcsv{-dev,3} \
        libpcre2-{dev,8-0} zlib1g{-dev,} libzstd{-dev,1} nettle-dev '?exact-name(libnettle8)|?exact-name(libnettle8t64)' libcurl4-openssl-dev)
    for package in "$state"/*.deb; do dpkg -x "$package" "$root.partial"; done
    mv "$root.partial" "$root"
fi

libraries=$root/usr/lib/aarch64-linux-gnu
# To save build time, optimize only the back ends. `make test` covers the portable kernels, so they
# are not optimized either.
backend_flags='$<IF:$<STREQUAL:$<TARGET_PROPERTY:NAME>,kernels_portable>,-DCOMPACT_KERNELS,-O3>'
PKG_CONFIG_LIBDIR=$libraries/pkgconfig PKG_CONFIG_SYSROOT_DIR=$root \
    cmake -S . -B build/arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DMOXIE_WERROR=ON \
    -DCMAKE_C_FLAGS_RELEASE=-O0 -DMOXIE_BACKEND_FLAGS="$backend_flags" >/dev/null
cmake --build build/arm -j "$(nproc)" --target test_ops

export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu QEMU_SET_ENV=LD_LIBRARY_PATH=$libraries OMP_WAIT_POLICY=passive
# Turn off SVE, since libc would use it and QEMU emulates it slowly.
cores=$(nproc)
seq -f "%g/$cores" "$cores" | xargs -P "$cores" -I SHARE qemu-aarch64 -cpu max,sve=off build/arm/tests/test_ops SHARE neon

# A processor without BF16 must choose the `neon` kernels, and train with them.
run=$(mktemp -d)
trap 'rm -rf "$run"' EXIT
qemu-aarch64 -cpu neoverse-n1 build/arm/moxie train tiny data.mock=true train.steps=1 train.seq_len=16 \
    train.global_batch=1 checkpoint.every=0 out="$run/out" 2>&1 | grep 'neon kernels'
