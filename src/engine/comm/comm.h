// A rank's messages to the others. Every collective is built from these, with sums in a fixed
// order.
#pragma once

#include "engine/comm/transport.h"

// Without a transport it is dry: it counts what it would send, and receives nothing.
typedef struct {
    Transport *transport;
    int rank, size;
    int64_t bytes_sent;
    bool uncounted; // a dry pass for memory alone: messages to thousands of ranks may be left out
} Comm;

static inline Group comm_world(const Comm *comm) {
    return (Group){0, 1, comm->size, comm->rank};
}

// All zeros is one that has ended.
typedef struct {
    Comm *comm;
    Channel channel;
    Group group;
    int handle;
    bool has_messages;
} Exchange;

Exchange exchange_open(Comm *comm, Channel channel, Group group);

// `member` is another rank's place in the group. The memory is in use until the wait is over.
void exchange_send(Exchange *exchange, int member, const void *data, int64_t bytes);
void exchange_receive(Exchange *exchange, int member, void *data, int64_t bytes);

void exchange_start(Exchange *exchange);
void exchange_wait(Exchange *exchange);
