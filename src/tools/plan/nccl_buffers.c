// The connections are counted by making them, as a run does, on a transport that moves nothing.
#include "tools/plan/nccl_buffers.h"

#include <stdlib.h>
#include <string.h>

#include "engine/comm/nccl/channels.h"
#include "engine/parallel/process_groups.h"

enum {
    // For each of NCCL's channels to a peer on NVLink: 10 MiB to receive in, and 2 MiB to send.
    CONNECTION_BYTES = 12 << 20,
    // A communicator's peers across the network share one pool, of this much for each channel.
    NETWORK_BYTES = 4 << 20,
    // NCCL gives every peer as many channels as the slowest gets, which is this across a network.
    NETWORK_CHANNELS = 2,
};

typedef struct {
    Channel channel;
    Group group;
} Communicator;

typedef struct {
    Transport transport;
    Range domain; // this rank's
    Communicator *communicators;
    size_t count;
    bool *is_host_peer; // by place in the domain
    int64_t bytes;
} Counter;

static void count_communicator(Transport *transport, Channel channel, Group group) {
    Counter *c = (Counter *)transport;
    for (size_t i = 0; i < c->count; i++) {
        const Communicator *known = &c->communicators[i];
        if (nccl_share_communicator(channel, group, known->channel, known->group))
            return;
    }
    c->communicators = grow(c->communicators, c->count, sizeof *c->communicators);
    c->communicators[c->count++] = (Communicator){channel, group};
    int64_t near = 0;
    for (int member = 0; member < group.size; member++)
        near += member != group.index && range_has(c->domain, group_rank(group, member));
    const int64_t blocks = nccl_max_blocks(channel);
    c->bytes += near == group.size - 1
                    ? near * blocks * CONNECTION_BYTES
                    : near * NETWORK_CHANNELS * CONNECTION_BYTES + blocks * NETWORK_BYTES;
}

// Without MPI the host's messages cross NCCL too, which connects two ranks when they first talk.
static void count_host_peer(Transport *transport, int ticket, Message message) {
    Counter *c = (Counter *)transport;
    if (!message.sends)
        memset(message.data, 0, (size_t)message.bytes);
    if (!range_has(c->domain, message.rank) || c->is_host_peer[message.rank - c->domain.first])
        return;
    c->is_host_peer[message.rank - c->domain.first] = true;
    c->bytes += (int64_t)nccl_max_blocks(CHANNEL_HOST) * CONNECTION_BYTES;
}

static int open_nothing(Transport *transport, Channel channel, Group group) {
    return 0;
}

static void move_nothing(Transport *transport, int ticket) {
}

int64_t nccl_buffer_bytes(const Layout *layout, int domain) {
    const int rank = layout->world.index, size = layout->world.size;
    Counter counter = {{rank, size, open_nothing, count_host_peer, move_nothing, move_nothing,
                        .connect = count_communicator},
                       .domain = {rank - rank % domain, domain},
                       .is_host_peer = allocate((size_t)domain, sizeof(bool))};
    groups_connect(layout, &(Comm){&counter.transport, rank, size});
    free(counter.is_host_peer);
    free(counter.communicators);
    return counter.bytes;
}
