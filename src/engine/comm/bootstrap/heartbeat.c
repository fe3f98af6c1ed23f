#include "engine/comm/bootstrap/heartbeat.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/util.h"
#include "engine/comm/bootstrap/rendezvous_server.h"

static const double CONNECT_SECONDS = 15;

// Sent through the transport, so only the job's ranks have it.
typedef struct {
    Secret secret;
    AddressList addresses;
} ServerInfo;

static void list_addresses(AddressList *list, int port) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *i = all; i; i = i->ifa_next) {
        const Address *address = (const Address *)i->ifa_addr;
        if (address && i->ifa_flags & IFF_UP && !(i->ifa_flags & IFF_LOOPBACK) &&
            !(i->ifa_addr->sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr)))
            addresses_add(list, i->ifa_addr, port);
    }
    freeifaddrs(all);
}

// Returns the listener, or -1.
static int start_listening(ServerInfo *info, bool loopback) {
    info->secret = entropy_secret();
    Address local = {.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}};
    int port = 0;
    const int listener = loopback ? listen_at(&local) : listen_everywhere(&port);
    if (listener >= 0 && loopback)
        addresses_add(&info->addresses, &local.any, address_port(&local));
    else if (listener >= 0)
        list_addresses(&info->addresses, port);
    return listener;
}

static bool accept_all(int listener, const ServerInfo *info, int *sockets, int ranks) {
    RendezvousServer server =
        rendezvous_server_open(listener, (Credentials){info->secret.text, 0, ranks});
    const bool ok = info->addresses.count &&
                    rendezvous_server_serve(&server, monotonic_seconds() + CONNECT_SECONDS);
    for (int rank = 0; rank < ranks; rank++) {
        sockets[rank] = server.peers[rank].socket;
        server.peers[rank].socket = -1;
    }
    rendezvous_server_close(&server);
    return ok;
}

static bool connect_to_rank_zero(const ServerInfo *info, const Comm *comm, int *socket) {
    const Credentials own = {info->secret.text, comm->rank, comm->size};
    Session session;
    if (!session_insist(&session, &info->addresses, &own, monotonic_seconds() + CONNECT_SECONDS))
        return false;
    *socket = session.socket;
    return true;
}

static int *try_connect(Comm *comm, bool loopback) {
    int *sockets = allocate((size_t)comm->size, sizeof *sockets);
    memset(sockets, -1, (size_t)comm->size * sizeof *sockets);
    ServerInfo info = {0};
    const int listener = comm->rank == 0 ? start_listening(&info, loopback) : -1;
    comm_broadcast(comm, 0, &info, sizeof info);
    const bool ok = comm->rank == 0
                        ? listener >= 0 && accept_all(listener, &info, sockets, comm->size)
                        : connect_to_rank_zero(&info, comm, &sockets[0]);
    if (comm_all_reduce_max(comm, !ok) == 0)
        return sockets;
    heartbeat_close(sockets, comm->size);
    return NULL;
}

// Ranks on one host open no port to the network, unless they are in containers that only share a
// name.
int *heartbeat_connect(Job *job) {
    int *sockets = job_host_block(job) == job->comm.size ? try_connect(&job->comm, true) : NULL;
    return sockets ? sockets : try_connect(&job->comm, false);
}

void heartbeat_close(int *sockets, int count) {
    for (int i = 0; sockets && i < count; i++) {
        if (sockets[i] >= 0)
            close(sockets[i]);
    }
    free(sockets);
}
