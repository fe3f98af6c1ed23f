// Where rank 0 admits the others; see engine/comm/bootstrap/session.h. It waits for no one caller,
// so strangers and silent connections hold nobody up.
#pragma once

#include "engine/comm/bootstrap/session.h"

typedef struct PendingClient PendingClient;

typedef struct {
    int listener;
    Credentials own;
    Session *peers; // for each rank; the socket is -1 while it is absent, and for rank 0
    int absent;
    char last_refusal[128];

    PendingClient *clients;
    int64_t accepted;
    struct pollfd *polls;
} RendezvousServer;

// It takes over the listener.
RendezvousServer rendezvous_server_open(int listener, Credentials own);

// Returns whether every rank has its seat. One that hangs up loses it, and may come again.
bool rendezvous_server_serve(RendezvousServer *server, double deadline);

// A rank that cannot be told loses its seat.
void rendezvous_server_broadcast(RendezvousServer *server, SessionMessage message);

// Also closes the sockets that are still in the seats.
void rendezvous_server_close(RendezvousServer *server);
