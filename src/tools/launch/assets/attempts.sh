# shellcheck shell=bash
# A scheduler cannot tell whether a restart makes progress. So each attempt records the checkpoint
# that it starts from, and this fails once too many attempts have started from the same checkpoint.
record_attempt() { # out, the job's id, the attempt's name, launch.restarts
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
    return 0 # the ranks report a folder that cannot be written
}
