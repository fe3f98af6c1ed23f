#!/usr/bin/env bash
# Runs the batch scripts of `moxie launch` under a real Slurm. Nothing in it is authenticated, so it
# lives in namespaces that reach no other network, and that end its daemons with this script.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ "${1:-}" != --inside ]; then
    PATH=$PATH:/usr/sbin scripts/setup.sh slurmctld:slurmctld slurmd:slurmd sbatch:slurm-client \
        ip:iproute2 shellcheck:shellcheck /usr/bin/python3:python3
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    as_root=() # Slurm's daemons call setgroups(), which an ordinary user's namespace forbids
    [ "$(id -u)" -eq 0 ] || as_root=(sudo --preserve-env=MOXIE_PROGRAM)
    "${as_root[@]}" timeout -s KILL 900 unshare --net --mount --uts --ipc --pid --fork --kill-child \
        --mount-proc tests/services/slurm.sh --inside "$work"
    exit
fi

export MOXIE_PLAIN=$PWD/build/moxie MOXIE_PROGRAM=${MOXIE_PROGRAM:-$PWD/build/sanitize/emulated/moxie}
checks=$PWD/tests/services/slurm/jobs.py
mount -t tmpfs none "$2"
cd "$2"
unset "${!SLURM@}" "${!SBATCH_@}" "${!SQUEUE_@}" "${!SCANCEL_@}"
export SLURM_CONF=$PWD/slurm.conf HOME=$PWD TMPDIR=$PWD PATH=$PATH:/usr/sbin OMP_WAIT_POLICY=passive
mount -t tmpfs none /run
mount -t tmpfs none /sys/fs/cgroup # slurmd must leave the machine's alone

# Each node is a host on one switch. A job on GPUs takes the first two, and the others run alone.
nodes=(gpu1 gpu2 cpu1 cpu2)
hostname head
printf '127.0.0.1 localhost\n10.0.0.100 head\n' >hosts
mount --bind hosts /etc/hosts
ip link set lo up
ip link add switch up type bridge
ip address add 10.0.0.100/24 dev switch
for i in "${!nodes[@]}"; do
    node=${nodes[i]} address=10.0.0.$((i + 1))
    echo "$address $node" >>hosts
    ip netns add "$node"
    ip link add "$node" up master switch type veth peer name eth0 netns "$node"
    ip -n "$node" address add "$address/24" dev eth0
    for link in lo eth0; do ip -n "$node" link set $link up; done
done

# KillOnBadExit and WaitTime are as at a site whose defaults would cut a save short.
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=head
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd-%n.pid
TmpFS=$PWD
MailProg=/bin/true
MessageTimeout=60
MinJobAge=900
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
TopologyPlugin=topology/tree
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=300
KillOnBadExit=1
WaitTime=1
NodeName=gpu[1-2] CPUs=8 RealMemory=8000 Gres=gpu:2
NodeName=cpu[1-2] CPUs=2 RealMemory=8000
PartitionName=DEFAULT Nodes=ALL
PartitionName=plain Default=YES
PartitionName=graceful GraceTime=600
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
END
echo CgroupPlugin=cgroup/v1 >cgroup.conf
echo 'NodeName=gpu[1-2] Name=gpu File=/dev/zero,/dev/full' >gres.conf
# The network orders the nodes otherwise than their names do.
printf 'SwitchName=%s\n' 'a Nodes=gpu2' 'b Nodes=gpu1,cpu[1-2]' 'top Switches=a,b' >topology.conf

mkdir state
slurmctld -D >slurmctld.log 2>&1 &
for node in "${nodes[@]}"; do
    mkdir "spool-$node"
    nsenter --net="/run/netns/$node" unshare --uts sh -c "hostname $node; exec slurmd -D" >"slurmd-$node.log" 2>&1 &
done

/usr/bin/python3 -B "$checks" || {
    tail -n 8 ./*.log >&2
    exit 1
}
