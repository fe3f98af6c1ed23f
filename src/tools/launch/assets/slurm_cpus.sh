# shellcheck shell=bash disable=SC2034,SC2154 # the other parts of the script set and use these
# Starts a CPU job in the background, with one Slurm task for each MPI rank. The array `step` holds
# the srun command.
start_ranks() {
    # With these variables set, the ranks would connect through Moxie's TCP rendezvous and not MPI.
    unset MOXIE_JOB_SECRET WORLD_SIZE RANK
    "${step[@]}" "$program" train "$recipe" &
    srun_id=$!
}
