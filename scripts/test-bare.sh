#!/usr/bin/env bash
# Tests Moxie as a new user would, in a minimal Debian chroot. It installs the Debian package and
# trains. It then clones the last commit, and runs `make demo`, `make test` and `make install`. With
# the argument `clang`, it also tests a Clang build. It needs root, and uses this machine's apt mirror.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "${1:-}" != --inside ]; then
    PATH=$PATH:/usr/sbin scripts/setup.sh debootstrap:debootstrap
    make deb
    bare=$(mktemp -d)
    trap 'rm -rf --one-file-system "$bare"' EXIT
    unshare --mount --pid --fork --kill-child scripts/test-bare.sh --inside "$bare" "$@"
    exit
fi

bare=$2
# shellcheck disable=SC1091
suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
# shellcheck disable=SC2016 # apt expands REPO_URI, not the shell
mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $suite" | sed -n 1p)
debootstrap --variant=minbase --include=ca-certificates "$suite" "$bare" "$mirror" >/dev/null
cp -L /etc/{hosts,resolv.conf} "$bare/etc/"
chmod 755 "$bare"
mount --bind "$bare" "$bare"
mount -t proc none "$bare/proc"
for folder in dev sys; do mount --rbind /$folder "$bare/$folder"; done
git clone --quiet --bare . "$bare/moxie.git"
cp build/package/moxie_*.deb "$bare/moxie.deb"

inside() {
    local start=$SECONDS
    chroot "$bare" env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root DEBIAN_FRONTEND=noninteractive \
        ${http_proxy:+"http_proxy=$http_proxy"} sh -ec "$1"
    echo "==== passed in $((SECONDS - start)) s: $1"
}
install='apt-get install -y -qq --no-install-recommends'
inside "apt-get update -qq; $install /moxie.deb >/dev/null; cd; moxie train tiny data.mock=true train.steps=2"
inside "$install git make >/dev/null; git clone --quiet file:///moxie.git /clone; cd /clone; make demo"
inside "cd /clone; make test"
inside "cd /clone; scripts/test-install.sh /usr; make install PREFIX=/opt/moxie >/dev/null; scripts/test-install.sh /opt/moxie"
[ "${3:-}" != clang ] || inside "$install clang libomp-dev >/dev/null; cd /clone; make clean; CC=clang make test"
