#!/usr/bin/env bash
# Gives the manifests of `moxie launch` to a real Kubernetes API server, with its job controller and
# garbage collector, in namespaces that reach no other network. MOXIE_CRDS names a folder with the
# definitions of JobSet and ComputeDomain, and MOXIE_KUBERNETES one with the programs.
set -euo pipefail
cd "$(dirname "$0")/../.."

programs=${MOXIE_KUBERNETES:-$PWD/build/kubernetes/bin}
if [ "${1:-}" != --inside ]; then
    scripts/setup.sh ip:iproute2 openssl:openssl /usr/bin/python3:python3
    /usr/bin/python3 -c 'import yaml' 2>/dev/null || scripts/setup.sh :python3-yaml
    if [ ! -x "$programs/kube-apiserver" ]; then
        command -v micromamba >/dev/null || {
            echo "kubernetes.sh needs micromamba, or etcd and Kubernetes 1.34 in MOXIE_KUBERNETES" >&2
            exit 1
        }
        micromamba create --quiet --yes --prefix "$(dirname "$programs")" --channel conda-forge \
            etcd 'kubernetes-server=1.34' 'kubernetes-client=1.34'
    fi
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    timeout 900 unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
        tests/services/kubernetes.sh --inside "$work"
    exit
fi

export MOXIE_CRDS=${MOXIE_CRDS:+$(realpath -m "$MOXIE_CRDS")} MOXIE_PLAIN=$PWD/build/moxie
checks=$PWD/tests/services/gke/cluster.py
mount -t tmpfs none "$2"
cd "$2"
ip link set lo up
export PATH=$programs:$PATH HOME=$PWD KUBECONFIG=$PWD/kubeconfig no_proxy=127.0.0.1 NO_PROXY=127.0.0.1
export GOGC=400 # these servers spend half their short lives collecting garbage otherwise

openssl ecparam -name prime256v1 -genkey -noout -out key.pem
openssl req -x509 -key key.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out certificate.pem
openssl rand -hex 16 >token
echo "$(<token),tester,1,system:masters" >tokens.csv
cat >kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: certificate.pem}}]
users: [{name: test, user: {token: "$(<token)"}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
END

ETCD_UNSUPPORTED_ARCH=arm64 etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380 >etcd.log 2>&1 &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 192.0.2.1 \
    --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --allow-privileged \
    --tls-cert-file certificate.pem --tls-private-key-file key.pem --token-auth-file tokens.csv \
    --service-account-key-file key.pem --service-account-signing-key-file key.pem \
    --service-account-issuer https://kubernetes.test --enable-priority-and-fairness=false >apiserver.log 2>&1 &

/usr/bin/python3 -B "$checks" || {
    tail -n 5 ./*.log >&2
    exit 1
}
