# shellcheck shell=bash disable=SC2016,SC2034,SC2154 # the other parts of the script set and use these
# Starts a GPU job in the background. Each node runs one `moxie node`, which starts a rank for each
# GPU. The array `step` holds the srun command.
start_ranks() {
    local places order='' leader=localhost
    if [ "$nodes" -gt 1 ]; then
        # Slurm orders nodes by name, but neighboring ranks should share a rack or a switch. This
        # asks each node for its address in the network topology, and sorts the nodes by that
        # address.
        places=$(srun --export=ALL --mpi=none --ntasks="$nodes" --ntasks-per-node=1 --kill-on-bad-exit=1 \
            --wait=0 sh -c 'echo "place ${SLURM_TOPOLOGY_ADDR:-none} $SLURMD_NODENAME $(uname -n)"' |
            grep '^place ' | LC_ALL=C sort -V) || return
        order=$(cut -d ' ' -f 3 <<<"$places")
        leader=$(head -n 1 <<<"$places" | cut -d ' ' -f 4)
    fi
    # This secret authenticates the ranks of this attempt. It exists only in their environment.
    MOXIE_JOB_SECRET=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n') || return
    export MOXIE_JOB_SECRET

    # This code runs on each node. It finds the node's position in the sorted list of nodes ($1),
    # and passes that position to `moxie node` as the node's index.
    local on_node='index=0
        for node in $1; do [ "$node" != "$SLURMD_NODENAME" ] || break; index=$((index + 1)); done
        shift
        exec "$@" --index $index'
    "${step[@]}" sh -c "$on_node" sh "$order" "$program" node "$recipe" "launch.port=$port" \
        --ranks "$node_ranks" --nodes "$nodes" --leader "$leader" --log-folder "$logs" --log-name "$attempt" &
    srun_id=$!
}
