#!/usr/bin/env bash
# Trains across two hosts that are network namespaces, joined by one link. Then kills a rank, cuts
# the link, and resumes after each. The script runs in a new user namespace, so it needs no privileges
# if the system allows user namespaces. Its processes cannot reach another network, or outlive it.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ "${1:-}" != --inside ]; then
    scripts/setup.sh ip:iproute2 mpirun:openmpi-bin
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    timeout 300 unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
        scripts/test-hosts.sh --inside "$work"
    exit
fi

moxie=$PWD/build/moxie
cd "$2"
export TMPDIR=$PWD
mount -t tmpfs none /run
for host in one two; do ip netns add $host; done
ip link add wire netns one type veth peer name wire netns two
ip -n one address add 10.0.0.1/24 dev wire
ip -n two address add 10.0.0.2/24 dev wire
for host in one two; do
    ip -n $host link set lo up
    ip -n $host link set wire up
    # mpirun waits for its daemons until TCP gives up on them, which is usually a quarter of an hour.
    ip netns exec $host sh -c 'echo 5 >/proc/sys/net/ipv4/tcp_retries2'
done

# mpirun uses this script in place of ssh, to run a command on a host.
cat >enter <<'END'
#!/bin/sh
case $1 in 10.0.0.1) host=one ;; 10.0.0.2) host=two ;; *) exit 1 ;; esac
shift
hide=true
[ $host = one ] || [ ! -e hides ] || hide="mount --bind other private"
exec ip netns exec $host unshare --uts sh -c "hostname $host; $hide; $*"
END
# Runs a rank, and records its process id and exit status. If the rank is killed, this wrapper stays
# alive. Otherwise mpirun would kill the other ranks before the test could see them exit by themselves.
cat >rank <<'END'
#!/bin/sh
trap '' TERM
"$@" 2>>log-$OMPI_COMM_WORLD_RANK &
echo $! >pid-$OMPI_COMM_WORLD_RANK
wait $!
status=$?
echo $status >status-$OMPI_COMM_WORLD_RANK
[ $status -ne 137 ] || sleep 60
exit $status
END
chmod +x enter rank

# Tokens are routed at random and every key is selected, so rounding differences between layouts
# cannot change a top-k choice. The larger epsilon keeps AdamW from magnifying those differences.
recipe=(train tiny data.mock=true precision=fp32 train.seq_len=32 train.global_batch=4
    train.force_balance=true model.index_topk=32 loss.indexer=0 optimizer.eps=1e-5
    train.steps=1000 train.threads=1 checkpoint.every=2
    parallel.tp=1 parallel.pp=1 parallel.ep=1 parallel.shard=optimizer
    ${MOXIE_TEST_SEED:+"train.seed=$MOXIE_TEST_SEED"} ${MOXIE_TEST_KERNELS:+"train.backend=$MOXIE_TEST_KERNELS"})
timeout=4

fail() {
    echo "test-hosts: $1" >&2
    tail -n 20 log* status-* >&2
    exit 1
}

start() { # starts the job in the background; the arguments are extra settings
    rm -f log* pid-* status-*
    ./enter 10.0.0.1 mpirun --allow-run-as-root --bind-to none --host 10.0.0.1:2,10.0.0.2:2 \
        --mca plm_rsh_agent "$PWD/enter" --mca pml ob1 --mca btl self,vader,tcp --mca mpi_yield_when_idle 1 \
        ./rank "$moxie" "${recipe[@]}" out=run parallel.timeout=$timeout "$@" >log 2>&1 </dev/null &
    launcher=$!
}

steps() { wc -l 2>/dev/null <run/metrics.jsonl || echo 0; }

within() { # SECONDS MESSAGE COMMAND...: fails with MESSAGE unless COMMAND succeeds within SECONDS
    local deadline=$((SECONDS + $1)) what=$2
    shift 2
    until "$@"; do
        [ $SECONDS -lt $deadline ] || fail "$what"
        sleep 0.05
    done
}

has_reached() { [ "$(steps)" -ge "$1" ]; }
is_gone() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }

ends_cleanly() { # checks that the job exits and reports an error after the fault that $1 describes
    for pid in $(cat pid-*) $launcher; do within $((timeout + 20)) "a process outlived $1" is_gone "$pid"; done
    if wait $launcher || grep -qs '^0$' status-*; then fail "success was reported after $1"; fi
    grep -h '^moxie, rank' log-* || fail "no rank named the fault after $1"
}

echo "Experts across the hosts, and then a killed rank:"
start parallel.ep=4
within 60 "the job did not start" has_reached 8
grep 'experts over 4, in domains of 2' log-0 || fail "the hosts were not told apart"
kill -KILL "$(cat pid-3)"
ends_cleanly "a killed rank"
[ "$(cat log-[012] | grep -c 'rank 3 on two has died')" -eq 3 ] || fail "not every rank named the killed one"

echo "A pipeline across the hosts, and then a cut link:"
goal=$(($(steps) + 6))
start parallel.pp=2 parallel.tp=2
within 60 "the job did not resume" has_reached $goal
grep resuming log-0 || fail "the job started afresh"
ip -n two link set wire down
ends_cleanly "a cut link"
{ grep -q 'on two has .*cut off' log-[01] && grep -q 'on one has .*cut off' log-[23]; } ||
    fail "each host did not name the other"
ip -n two link set wire up

echo "Data across the hosts, to the end:"
goal=$(($(steps) + 4))
start parallel.shard=parameters train.stop_after=$goal
wait $launcher || fail "the job failed"
grep resuming log-0 || fail "the job started afresh"

echo "A folder that is not shared, though each host has one of that name:"
mkdir -p private/run other/run
cp run/recipe.yaml other/run
touch hides
start out=private/run
if wait $launcher || ! grep 'all hosts share' log-0; then fail "the folder was not refused"; fi

"$moxie" "${recipe[@]}" out=alone train.stop_after=$goal 2>log-alone
losses() { sed 's/.*"loss": \([^,]*\),.*/\1/' "$1/metrics.jsonl"; }
paste <(losses run) <(losses alone) | LC_ALL=C awk -v steps=$goal '
    { error = $1 / $2 - 1; if (error < 0) error = -error; if (error > worst) worst = error }
    END { printf "%d steps, within %.1e of one rank that was never stopped\n", NR, worst; exit !(NR == steps && worst < 1e-5) }' ||
    fail "the losses differ"
