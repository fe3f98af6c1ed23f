#!/usr/bin/env bash
# Runs a command as two ranks, on two hosts that are simulated by network namespaces. As with pods,
# rank 0 is known only by a host name, which starts to resolve late, and to an IPv6 address.
# test_jobs.c runs this script in fresh namespaces.
set -euo pipefail
[ $$ -eq 1 ] || { echo "two_hosts.sh must run in its own namespaces" >&2; exit 2; }

mount -t tmpfs none /run
echo 'hosts: files' >nsswitch.conf
: >hosts
for file in nsswitch.conf hosts; do [ ! -e /etc/$file ] || mount --bind $file /etc/$file; done
for rank in 0 1; do ip netns add host$rank; done
ip link add wire netns host0 type veth peer name wire netns host1
for rank in 0 1; do
    ip -n host$rank address add 10.0.0.$((rank + 1))/24 dev wire
    ip -n host$rank address add fd00::$((rank + 1))/64 dev wire nodad
    ip -n host$rank link set lo up
    ip -n host$rank link set wire up
done

export WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=leader.test MASTER_PORT=29500 NCCL_SOCKET_IFNAME=wire
export MOXIE_JOB_SECRET=the-secret-of-a-test
on_host() { # rank, command
    RANK=$1 ip netns exec "host$1" unshare --uts sh -c "hostname host$1"' && exec "$@"' sh "${@:2}"
}

if MOXIE_JOIN_TIMEOUT=1 on_host 1 "$@" 2>early; then exit 1; fi
grep 'MASTER_ADDR=leader.test has no address' early

on_host 1 "$@" &
second=$!
on_host 0 "$@" &
sleep 1
echo 'fd00::1 leader.test' >>hosts
wait $!
wait $second
