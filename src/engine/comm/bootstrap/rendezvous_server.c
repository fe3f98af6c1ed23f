#include "engine/comm/bootstrap/rendezvous_server.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/host.h"
#include "base/util.h"

// These size the table of clients that have connected but not yet authenticated. It has room for
// all ranks to connect at once, even though a rank may connect to several of the server's
// addresses. When the table is full, the oldest client is dropped.
enum { CLIENTS_PER_RANK = 2, SPARE_CLIENTS = 64 };

// A rank is dropped if its host has not acknowledged a TCP packet for this long, so that a
// replacement with the same rank number can join.
enum { UNACKNOWLEDGED_MILLISECONDS = 30000 };

// A client that has been sent a challenge, and has not yet completed its response.
struct PendingClient {
    int socket;
    int64_t serial; // the order of arrival
    Challenge challenge;
    ChallengeResponse response;
    size_t received;
};

static int client_capacity(const RendezvousServer *server) {
    return CLIENTS_PER_RANK * server->own.size + SPARE_CLIENTS;
}

RendezvousServer rendezvous_server_open(int listener, Credentials own) {
    // The server needs a socket for every rank, so raise the limit on open files as far as allowed.
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    RendezvousServer server = {listener, own, allocate((size_t)own.size, sizeof(Session)),
                               own.size - 1};
    server.clients = allocate((size_t)client_capacity(&server), sizeof(PendingClient));
    server.polls =
        allocate((size_t)own.size + (size_t)client_capacity(&server), sizeof(struct pollfd));
    for (int rank = 0; rank < own.size; rank++)
        server.peers[rank].socket = -1;
    for (int i = 0; i < client_capacity(&server); i++)
        server.clients[i].socket = -1;
    return server;
}

static void close_socket(int *socket) {
    if (*socket >= 0)
        close(*socket);
    *socket = -1;
}

static void drop_peer(RendezvousServer *server, int rank) {
    close_socket(&server->peers[rank].socket);
    server->absent++;
}

static PendingClient *slot_for_client(const RendezvousServer *server) {
    PendingClient *oldest = server->clients;
    for (PendingClient *c = server->clients; c < server->clients + client_capacity(server); c++) {
        if (c->socket < 0)
            return c;
        oldest = c->serial < oldest->serial ? c : oldest;
    }
    close_socket(&oldest->socket);
    return oldest;
}

// Accepts one connection and sends it a challenge. Returns false if none was waiting.
static bool challenge_next(RendezvousServer *server) {
    const int socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0 && (errno == EMFILE || errno == ENFILE)) {
        snprintf(server->last_refusal, sizeof server->last_refusal,
                 "rank 0 has reached its limit of open files (see ulimit -n)");
        usleep(10000);
    }
    if (socket < 0)
        return false;
    PendingClient *client = slot_for_client(server);
    *client = (PendingClient){socket, ++server->accepted, {SESSION_PROTOCOL}};
    entropy_fill(client->challenge.nonce, sizeof client->challenge.nonce);
    if (!send_nonblocking(socket, &client->challenge, sizeof client->challenge))
        close_socket(&client->socket);
    return true;
}

// Checks the client's response, and returns whether it has joined as a peer.
static bool authenticate(RendezvousServer *server, const PendingClient *client) {
    const uint32_t rank = ntohl(client->response.rank), size = ntohl(client->response.size);
    Session session =
        session_begin(client->socket, server->own.secret, &client->challenge, &client->response);
    char *refusal = server->last_refusal;
    const size_t capacity = sizeof server->last_refusal;
    if (!macs_equal(client->response.proof, session_proof(&session))) {
        snprintf(refusal, capacity, "it did not know the secret");
        // Reply with zeros, which reveal nothing about the secret. They fail authentication at the
        // client, which then reports that the secrets differ.
        send_nonblocking(client->socket, &(EncryptedMessage){0}, sizeof(EncryptedMessage));
        return false;
    }
    if (size != (uint32_t)server->own.size) {
        snprintf(refusal, capacity, "rank %u has WORLD_SIZE=%u, but rank 0 has %d", rank, size,
                 server->own.size);
    } else if (rank == 0 || rank >= size || server->peers[rank].socket >= 0) {
        snprintf(refusal, capacity, "RANK=%u is taken", rank);
    } else {
        if (!session_send(&session, (SessionMessage){MESSAGE_ADMITTED}))
            return false;
        server->peers[rank] = session;
        server->absent--;
        return true;
    }
    SessionMessage message = {MESSAGE_REFUSED};
    snprintf(message.body, sizeof message.body, "%s", refusal);
    session_send(&session, message);
    return false;
}

static void read_response(RendezvousServer *server, PendingClient *client) {
    const ssize_t count = recv(client->socket, (char *)&client->response + client->received,
                               sizeof client->response - client->received, MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN)
        return;
    if (count > 0 && (client->received += (size_t)count) < sizeof client->response)
        return;
    if (count > 0 && authenticate(server, client))
        client->socket = -1; // the socket now belongs to `peers`, and must stay open
    close_socket(&client->socket);
}

bool rendezvous_server_serve(RendezvousServer *server, double deadline) {
    const int size = server->own.size, capacity = client_capacity(server);
    struct pollfd *polls = server->polls;
    while (server->absent && monotonic_seconds() < deadline) {
        // List only open sockets, as poll() rejects a list longer than the open-file limit.
        int count = 0;
        for (int rank = 1; rank < size; rank++) {
            if (server->peers[rank].socket >= 0)
                polls[count++] = (struct pollfd){server->peers[rank].socket, POLLIN};
        }
        for (int i = 0; i < capacity; i++) {
            if (server->clients[i].socket >= 0)
                polls[count++] = (struct pollfd){server->clients[i].socket, POLLIN};
        }
        polls[count++] = (struct pollfd){server->listener, POLLIN};
        if (!poll_until(polls, count, deadline))
            break;
        const struct pollfd *next = polls;
        // A joined rank sends nothing, so any event on its socket means that it has disconnected.
        for (int rank = 1; rank < size; rank++) {
            if (server->peers[rank].socket >= 0 && next++->revents)
                drop_peer(server, rank);
        }
        for (int i = 0; i < capacity; i++) {
            if (server->clients[i].socket >= 0 && next++->revents)
                read_response(server, &server->clients[i]);
        }
        // Each pass of the outer loop scans every socket. Accepting one connection per pass would
        // take quadratic time in a large job, so connections are accepted in batches.
        for (int batch = next->revents ? 1 + size / 16 : 0; batch && challenge_next(server);)
            batch--;
    }
    return !server->absent;
}

void rendezvous_server_broadcast(RendezvousServer *server, SessionMessage message) {
    for (int rank = 1; rank < server->own.size; rank++) {
        Session *peer = &server->peers[rank];
        if (peer->socket < 0)
            continue;
        setsockopt(peer->socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){UNACKNOWLEDGED_MILLISECONDS},
                   sizeof(int));
        if (!session_send(peer, message))
            drop_peer(server, rank);
    }
}

void rendezvous_server_close(RendezvousServer *server) {
    for (int rank = 0; rank < server->own.size; rank++)
        close_socket(&server->peers[rank].socket);
    for (int i = 0; i < client_capacity(server); i++)
        close_socket(&server->clients[i].socket);
    close(server->listener);
    free(server->peers);
    free(server->clients);
    free(server->polls);
    *server = (RendezvousServer){0};
}
