#!/usr/bin/env bash
# Has TensorBoard's own readers open the event files of runs that are killed and resumed. The check
# lives in its own namespaces, so that its server reaches no network and cannot outlive it.
set -euo pipefail
cd "$(dirname "$0")/../.."

tools=build/services/tensorboard-venv
scripts/setup.sh ip:iproute2 python3:python3
if [ ! -x $tools/bin/tensorboard ]; then
    python3 -c 'import ensurepip' 2>/dev/null || scripts/setup.sh :python3-venv
    python3 -m venv $tools
    $tools/bin/pip install --quiet --disable-pip-version-check --no-compile 'tensorboard==2.22.*'
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
TMPDIR=$work timeout 600 unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
    sh -c 'ip link set lo up && exec "$@"' sh \
    $tools/bin/python tests/services/check_tensorboard.py "$PWD/build/moxie" "$work"
