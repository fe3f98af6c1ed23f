// The server on which rank 0 authenticates the other ranks; see engine/comm/bootstrap/session.h. It
// never blocks on a single client, so a connection from an unrelated program, or one that sends
// nothing, cannot delay the job.
#pragma once

#include "engine/comm/bootstrap/session.h"

typedef struct PendingClient PendingClient;

typedef struct {
    int listener;
    Credentials own;
    Session *peers;         // indexed by rank; the socket is -1 for rank 0 and for absent ranks
    int absent;             // the number of ranks that have not joined
    char last_refusal[128]; // why a client was last refused

    PendingClient *clients; // connections that have not yet authenticated
    int64_t accepted;       // the number of connections so far
    struct pollfd *polls;
} RendezvousServer;

// The server takes ownership of the listening socket.
RendezvousServer rendezvous_server_open(int listener, Credentials own);

// Serves until all ranks have joined or the deadline passes, and returns whether all have. A rank
// that disconnects counts as absent, and may join again.
bool rendezvous_server_serve(RendezvousServer *server, double deadline);

// Sends the message to every joined rank, and drops any rank that it cannot be sent to.
void rendezvous_server_broadcast(RendezvousServer *server, SessionMessage message);

// Also closes every socket that is still in `peers`.
void rendezvous_server_close(RendezvousServer *server);
