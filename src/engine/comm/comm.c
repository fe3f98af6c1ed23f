#include "engine/comm/comm.h"

#include <string.h>

#include "base/error.h"

Exchange exchange_open(Comm *comm, Channel channel, ProcessGroup group) {
    return (Exchange){comm, channel, group};
}

static Transport *transport_of(const Exchange *exchange) {
    return transport_for(exchange->comm->transport, exchange->channel);
}

static void add(Exchange *exchange, int member, bool sends, void *data, int64_t bytes) {
    REQUIRE(member >= 0 && member < exchange->group.size && member != exchange->group.index);
    if (!bytes || !exchange->comm->transport)
        return;
    Transport *transport = transport_of(exchange);
    if (!exchange->has_messages)
        exchange->handle = transport->open(transport, exchange->channel, exchange->group);
    exchange->has_messages = true;
    transport->add(transport, exchange->handle,
                   (P2pMessage){group_rank(exchange->group, member), sends, data, bytes});
}

void exchange_send(Exchange *exchange, int member, const void *data, int64_t bytes) {
    exchange->comm->bytes_sent += bytes;
    add(exchange, member, true, (void *)data, bytes);
}

void exchange_receive(Exchange *exchange, int member, void *data, int64_t bytes) {
    if (!exchange->comm->transport && exchange->channel == CHANNEL_HOST)
        memset(data, 0, (size_t)bytes);
    add(exchange, member, false, data, bytes);
}

void exchange_start(Exchange *exchange) {
    if (exchange->has_messages)
        transport_of(exchange)->start(transport_of(exchange), exchange->handle);
}

void exchange_wait(Exchange *exchange) {
    if (exchange->has_messages)
        transport_of(exchange)->wait(transport_of(exchange), exchange->handle);
    *exchange = (Exchange){0};
}
