#include "engine/comm/comm.h"

#include <string.h>

#include "base/error.h"

Exchange exchange_open(Comm *comm, Channel channel, ProcessGroup group) {
    return (Exchange){comm, channel, group};
}

static void add_message(Exchange *exchange, int member, bool sends, void *data, int64_t bytes) {
    REQUIRE(member >= 0 && member < exchange->group.size && member != exchange->group.index);
    if (!bytes || !exchange->comm->transport)
        return;
    Transport *transport = transport_for(exchange->comm->transport, exchange->channel);
    if (!exchange->transport)
        exchange->handle = transport->open(transport, exchange->channel, exchange->group);
    exchange->transport = transport;
    transport->add(transport, exchange->handle,
                   (P2pMessage){group_rank(exchange->group, member), sends, data, bytes});
}

void exchange_send(Exchange *exchange, int member, const void *data, int64_t bytes) {
    exchange->comm->bytes_sent += bytes;
    add_message(exchange, member, true, (void *)data, bytes);
}

void exchange_receive(Exchange *exchange, int member, void *data, int64_t bytes) {
    // In a dry run nothing arrives, but the caller may still read a host buffer, so fill it with
    // zeros.
    if (!exchange->comm->transport && exchange->channel == CHANNEL_HOST)
        memset(data, 0, (size_t)bytes);
    add_message(exchange, member, false, data, bytes);
}

void exchange_start(Exchange *exchange) {
    if (exchange->transport)
        exchange->transport->start(exchange->transport, exchange->handle);
}

void exchange_wait(Exchange *exchange) {
    if (exchange->transport)
        exchange->transport->wait(exchange->transport, exchange->handle);
    *exchange = (Exchange){0};
}
