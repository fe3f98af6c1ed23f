# shellcheck shell=bash disable=SC2154 # the other parts of the script set these
say() { echo "moxie: $*" >&2; }

# Ends the job for good.
finish() { # argument: the reason
    say "$1; the job ends with status $status"
    exit "$status"
}

# Exits after scancel or a preemption. Slurm itself then decides whether to requeue the job.
leave_to_slurm() {
    say "this attempt was ended from outside, with status $status; after a pre-emption Slurm requeues it"
    exit "$status"
}

# Runs a command up to four times, until it succeeds. Status 127 (not found) is not retried.
retry() {
    local pause
    for pause in 1 3 9; do
        "$@" && return
        [ $? -ne 127 ] || return 127
        sleep "$pause"
    done
    "$@"
}

# With the word `incomplete`, scontrol does not requeue a job that has just been canceled.
requeue() { # argument: the reason
    say "$1; requeuing the job"
    retry scontrol requeue incomplete "$SLURM_JOB_ID" || finish "Slurm did not requeue it"
    exit "$status"
}

# Requeues the job, and counts this restart against launch.restarts. Slurm's own restart count
# cannot be used because it includes preemptions, so each counted restart leaves a .ended file.
restart() { # argument: the reason
    echo "$1" >"$logs/$attempt.ended" || finish "$1, and the restart cannot be recorded in $logs"
    local counted=("$logs/slurm-$SLURM_JOB_ID"-*.ended)
    [ ${#counted[@]} -le "$restarts" ] || finish "$1, and launch.restarts=$restarts is used up"
    requeue "$1 (restart ${#counted[@]} of $restarts)"
}

# Asks the ranks to save a checkpoint and stop. srun forwards SIGUSR1 to the ranks, whereas SIGTERM
# would make srun kill them.
ask_to_save() { [ -z "$srun_id" ] || kill -USR1 "$srun_id" 2>/dev/null; }

run_ranks() {
    start_ranks || return
    [ -z "$warned$ended" ] || ask_to_save # a signal arrived before srun was running
    while kill -0 "$srun_id" 2>/dev/null; do wait "$srun_id"; done # a signal ends `wait` early
    wait "$srun_id"
}

if [ -z "${SLURM_JOB_ID:-}" ]; then
    say "this is a batch script; submit it with sbatch"
    exit 2
fi
attempt=slurm-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
recipe=$logs/$attempt.yaml
# `warned` is set when Slurm signals that the time limit is near. `ended` is set when this script is
# told to terminate, as by scancel or a preemption.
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
# A preempted job is still RUNNING during its GraceTime. If the script simply exited then, Slurm
# would treat the job as finished, so the script requeues the job itself.
case $preempted in *[0-9]*) requeue "pre-empted" ;; esac

case $status in
129 | 130 | 138 | 143) # the ranks stopped for SIGHUP, SIGINT, SIGUSR1 or SIGTERM
    [ -n "$warned" ] || finish "the ranks were told to stop"
    restart "time is up"
    ;;
*) restart "the ranks failed with status $status" ;;
esac
