#!/usr/bin/env bash
# Runs the pods of a printed manifest as the kubelet would, with the emulated CUDA build, on two hosts
# that are network namespaces and share a mock of a bucket.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ "${1:-}" != --inside ]; then
    scripts/setup.sh ip:iproute2 /usr/bin/python3:python3
    /usr/bin/python3 -c 'import yaml' 2>/dev/null || scripts/setup.sh :python3-yaml
    pkg-config --exists fuse3 || scripts/setup.sh :libfuse3-dev
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    "${CC:-cc}" -D_GNU_SOURCE tests/services/bucket_mount.c -lfuse3 -o "$work/bucket_mount"
    timeout 900 unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
        tests/services/pods.sh --inside "$work"
    exit
fi

export MOXIE_PLAIN=$PWD/build/moxie MOXIE_PROGRAM=${MOXIE_PROGRAM:-$PWD/build/sanitize/emulated/moxie}
checks=$PWD/tests/services/gke/pods.py
cd "$2"
mount -t tmpfs none /run
for host in 0 1; do ip netns add host$host; done
ip link add eth0 netns host0 type veth peer name eth0 netns host1
for host in 0 1; do
    ip -n host$host address add 10.0.0.$((host + 1))/24 dev eth0
    ip -n host$host link set lo up
    ip -n host$host link set eth0 up
done
exec /usr/bin/python3 -B "$checks"
