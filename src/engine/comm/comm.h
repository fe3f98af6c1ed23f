// Point-to-point messages between ranks. Moxie builds every collective from these messages, and
// does not call MPI's or NCCL's collectives, so that it controls the order in which a reduction
// adds its terms.
#pragma once

#include "engine/comm/transport.h"

// A rank's handle for communication. `transport` is NULL in a single-process job, and in a dry run,
// in which the planner steps through the engine without computing. A Comm without a transport only
// counts the bytes that it would send.
typedef struct {
    Transport *transport;
    int rank, size;
    int64_t bytes_sent;
    bool memory_only; // this dry run only measures memory, so loops over many peers may be skipped
} Comm;

static inline ProcessGroup comm_world(const Comm *comm) {
    return (ProcessGroup){0, 1, comm->size, comm->rank};
}

// A batch of sends and receives; see transport.h for the rules. A zeroed Exchange counts as
// finished, so waiting for it returns at once.
typedef struct {
    Comm *comm;
    Channel channel;
    ProcessGroup group;
    int handle;
    Transport *transport; // NULL until the exchange has a message
} Exchange;

Exchange exchange_open(Comm *comm, Channel channel, ProcessGroup group);

// `member` is the peer's index in the group. The buffer is in use until exchange_wait() returns.
void exchange_send(Exchange *exchange, int member, const void *data, int64_t bytes);
void exchange_receive(Exchange *exchange, int member, void *data, int64_t bytes);

void exchange_start(Exchange *exchange);
void exchange_wait(Exchange *exchange);
