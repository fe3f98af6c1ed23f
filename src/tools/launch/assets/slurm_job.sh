# shellcheck shell=bash disable=SC2154 # the other parts of the script set these
say() { echo "moxie: $*" >&2; }

finish() { # why
    say "$1; the job ends with status $status"
    exit "$status"
}

leave_to_slurm() {
    say "this attempt was ended from outside, with status $status; after a pre-emption Slurm requeues it"
    exit "$status"
}

retry() {
    local pause
    for pause in 1 3 9; do
        "$@" && return
        [ $? -ne 127 ] || return 127
        sleep "$pause"
    done
    "$@"
}

# `incomplete` leaves the job alone if it has just been cancelled.
requeue() { # why
    say "$1; requeuing the job"
    retry scontrol requeue incomplete "$SLURM_JOB_ID" || finish "Slurm did not requeue it"
    exit "$status"
}

# Slurm's own restart count includes pre-emptions, so the restarts that count are recorded in files.
restart() { # why
    echo "$1" >"$logs/$attempt.ended" || finish "$1, and the restart cannot be recorded in $logs"
    local counted=("$logs/slurm-$SLURM_JOB_ID"-*.ended)
    [ ${#counted[@]} -le "$restarts" ] || finish "$1, and launch.restarts=$restarts is used up"
    requeue "$1 (restart ${#counted[@]} of $restarts)"
}

# srun forwards SIGUSR1 to the ranks, which then save. On SIGTERM it would kill them.
ask_to_save() { [ -z "$srun_id" ] || kill -USR1 "$srun_id" 2>/dev/null; }

run_ranks() {
    start_ranks || return
    [ -z "$warned$ended" ] || ask_to_save
    while kill -0 "$srun_id" 2>/dev/null; do wait "$srun_id"; done # a signal interrupts a wait
    wait "$srun_id"
}

if [ -z "${SLURM_JOB_ID:-}" ]; then
    say "this is a batch script; submit it with sbatch"
    exit 2
fi
attempt=slurm-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
recipe=$logs/$attempt.yaml
srun_id='' warned='' ended=''
trap 'warned=yes; say "time is nearly up, so the ranks will save and stop"; ask_to_save' USR1
trap 'ended=yes; ask_to_save' TERM INT HUP
[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

say "$attempt starts on ${SLURM_JOB_NODELIST:-this node}"
mkdir -p "${folders[@]}" && print_recipe >"$recipe" || exit 2
record_attempt "${logs%/logs}" "slurm-$SLURM_JOB_ID" "${SLURM_RESTART_COUNT:-0}" "$restarts" || exit 1
run_ranks
status=$? srun_id=''

[ $status -ne 0 ] || exit 0
[ $status -ne 2 ] || finish "a restart would not fix bad input"
[ -z "$ended" ] || leave_to_slurm
job_state=$(retry squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --Format=State:30,PreemptTime:30) ||
    finish "Slurm does not answer"
read -r state preempted <<<"$job_state"
[ "$state" = RUNNING ] || leave_to_slurm
# Within its GraceTime a job still counts as running, and would be lost if it just ended.
case $preempted in *[0-9]*) requeue "pre-empted" ;; esac

case $status in
129 | 130 | 138 | 143) # the ranks stopped for SIGHUP, SIGINT, SIGUSR1 or SIGTERM
    [ -n "$warned" ] || finish "the ranks were told to stop"
    restart "time is up"
    ;;
*) restart "the ranks failed with status $status" ;;
esac
