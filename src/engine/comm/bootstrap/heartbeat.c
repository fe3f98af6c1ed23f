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

static const double PATIENCE_SECONDS = 15;

// Sent through the transport, so only the job's ranks have it.
typedef struct {
    Secret secret;
    AddressList addresses;
} Invitation;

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
static int invite(Invitation *invitation, bool loopback) {
    invitation->secret = entropy_secret();
    Address local = {.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}};
    int port = 0;
    const int listener = loopback ? listen_at(&local) : listen_everywhere(&port);
    if (listener >= 0 && loopback)
        addresses_add(&invitation->addresses, &local.any, address_port(&local));
    else if (listener >= 0)
        list_addresses(&invitation->addresses, port);
    return listener;
}

static bool admit_all(int listener, const Invitation *invitation, int *sockets, int ranks) {
    RendezvousServer server =
        rendezvous_server_open(listener, (Credentials){invitation->secret.text, 0, ranks});
    const bool ok = invitation->addresses.count &&
                    rendezvous_server_serve(&server, monotonic_seconds() + PATIENCE_SECONDS);
    for (int rank = 0; rank < ranks; rank++) {
        sockets[rank] = server.seats[rank].socket;
        server.seats[rank].socket = -1;
    }
    rendezvous_server_close(&server);
    return ok;
}

static bool call_leader(const Invitation *invitation, const Comm *comm, int *socket) {
    const Credentials own = {invitation->secret.text, comm->rank, comm->size};
    Session session;
    if (!session_insist(&session, &invitation->addresses, &own,
                        monotonic_seconds() + PATIENCE_SECONDS))
        return false;
    *socket = session.socket;
    return true;
}

static int *connect_by(Comm *comm, bool loopback) {
    int *sockets = allocate((size_t)comm->size, sizeof *sockets);
    memset(sockets, -1, (size_t)comm->size * sizeof *sockets);
    Invitation invitation = {0};
    const int listener = comm->rank == 0 ? invite(&invitation, loopback) : -1;
    comm_broadcast(comm, 0, &invitation, sizeof invitation);
    const bool ok = comm->rank == 0
                        ? listener >= 0 && admit_all(listener, &invitation, sockets, comm->size)
                        : call_leader(&invitation, comm, &sockets[0]);
    if (comm_all_reduce_max(comm, !ok) == 0)
        return sockets;
    heartbeat_close(sockets, comm->size);
    return NULL;
}

// Ranks on one host open no port to the network, unless they are in containers that only share a
// name.
int *heartbeat_connect(Job *job) {
    int *sockets = job_host_block(job) == job->comm.size ? connect_by(&job->comm, true) : NULL;
    return sockets ? sockets : connect_by(&job->comm, false);
}

void heartbeat_close(int *sockets, int count) {
    for (int i = 0; sockets && i < count; i++) {
        if (sockets[i] >= 0)
            close(sockets[i]);
    }
    free(sockets);
}
