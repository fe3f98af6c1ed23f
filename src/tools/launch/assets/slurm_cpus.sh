# shellcheck shell=bash disable=SC2034,SC2154 # the other parts of the script set and use these
# Each task is an MPI rank.
start_ranks() {
    unset MOXIE_JOB_SECRET WORLD_SIZE RANK # these would select the rendezvous server instead of MPI
    "${step[@]}" "$program" train "$recipe" &
    srun_id=$!
}
