# shellcheck shell=bash
# A scheduler cannot tell whether a restarted job makes progress. Each attempt (the job's first
# start, or a restart) therefore calls record_attempt, which creates an empty file named after the
# checkpoint that the attempt starts from. The function fails if more than launch.restarts earlier
# attempts of this job started from that same checkpoint.
record_attempt() { # arguments: the run's folder, the job's ID, the attempt's name, launch.restarts
    local manifest newest=step-0 earlier
    for manifest in "$1"/checkpoints/step-*/manifest.json; do
        [ -e "$manifest" ] || continue
        manifest=${manifest%/*}
        newest=${manifest##*/}
    done
    earlier=("$1/logs/$2.from-$newest".*)
    if [ -e "${earlier[0]}" ] && [ ${#earlier[@]} -gt "$4" ]; then
        echo "moxie: the last ${#earlier[@]} attempts saved no new checkpoint, and launch.restarts is $4, so the job" \
            "ends; see why in $1/logs, and lower checkpoint.every if they were pre-empted" >&2
        return 1
    fi
    mkdir -p "$1/logs" && : >"$1/logs/$2.from-$newest.$3"
    return 0 # even if the folder cannot be written, because the ranks will report that error
}
