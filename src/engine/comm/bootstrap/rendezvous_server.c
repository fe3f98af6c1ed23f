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

// All ranks may call at once, on several addresses each. Beyond that the oldest caller makes room.
enum { CALLERS_A_RANK = 2, SPARE_CALLERS = 64 };

// The seat of a rank whose host has vanished comes free after this.
enum { UNACKNOWLEDGED_MILLISECONDS = 30000 };

// One that has been challenged.
struct Caller {
    int socket;
    int64_t call;
    Challenge challenge;
    Claim claim;
    size_t received;
};

static int caller_room(const RendezvousServer *server) {
    return CALLERS_A_RANK * server->own.size + SPARE_CALLERS;
}

RendezvousServer rendezvous_server_open(int listener, Credentials own) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    RendezvousServer server = {listener, own, allocate((size_t)own.size, sizeof(Session)),
                               own.size - 1};
    server.callers = allocate((size_t)caller_room(&server), sizeof(Caller));
    server.polls = allocate((size_t)own.size + (size_t)caller_room(&server), sizeof(struct pollfd));
    for (int rank = 0; rank < own.size; rank++)
        server.seats[rank].socket = -1;
    for (int i = 0; i < caller_room(&server); i++)
        server.callers[i].socket = -1;
    return server;
}

static void hang_up(int *socket) {
    if (*socket >= 0)
        close(*socket);
    *socket = -1;
}

static void unseat(RendezvousServer *server, int rank) {
    hang_up(&server->seats[rank].socket);
    server->absent++;
}

static Caller *place_for_caller(const RendezvousServer *server) {
    Caller *oldest = server->callers;
    for (Caller *c = server->callers; c < server->callers + caller_room(server); c++) {
        if (c->socket < 0)
            return c;
        oldest = c->call < oldest->call ? c : oldest;
    }
    hang_up(&oldest->socket);
    return oldest;
}

// False if nobody was waiting.
static bool challenge_next(RendezvousServer *server) {
    const int socket = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0 && (errno == EMFILE || errno == ENFILE)) {
        snprintf(server->last_refusal, sizeof server->last_refusal,
                 "rank 0 may open no more files (see ulimit -n)");
        usleep(10000);
    }
    if (socket < 0)
        return false;
    Caller *caller = place_for_caller(server);
    *caller = (Caller){socket, ++server->calls, {SESSION_PROTOCOL}};
    entropy_fill(caller->challenge.nonce, sizeof caller->challenge.nonce);
    if (!send_at_once(socket, &caller->challenge, sizeof caller->challenge))
        hang_up(&caller->socket);
    return true;
}

// Returns whether the caller has got a seat.
static bool judge(RendezvousServer *server, const Caller *caller) {
    const uint32_t rank = ntohl(caller->claim.rank), size = ntohl(caller->claim.size);
    Session session =
        session_begin(caller->socket, server->own.secret, &caller->challenge, &caller->claim);
    char *refusal = server->last_refusal;
    const size_t room = sizeof server->last_refusal;
    if (!macs_equal(caller->claim.proof, session_proof(&session))) {
        snprintf(refusal, room, "it did not know the secret");
        send_at_once(caller->socket, &(EncryptedMessage){0}, sizeof(EncryptedMessage));
        return false;
    }
    if (size != (uint32_t)server->own.size) {
        snprintf(refusal, room, "rank %u has WORLD_SIZE=%u, but rank 0 has %d", rank, size,
                 server->own.size);
    } else if (rank == 0 || rank >= size || server->seats[rank].socket >= 0) {
        snprintf(refusal, room, "RANK=%u is taken", rank);
    } else {
        if (!session_send(&session, (SessionMessage){MESSAGE_ADMITTED}))
            return false;
        server->seats[rank] = session;
        server->absent--;
        return true;
    }
    SessionMessage letter = {MESSAGE_REFUSED};
    snprintf(letter.body, sizeof letter.body, "%s", refusal);
    session_send(&session, letter);
    return false;
}

static void hear(RendezvousServer *server, Caller *caller) {
    const ssize_t count = recv(caller->socket, (char *)&caller->claim + caller->received,
                               sizeof caller->claim - caller->received, MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN)
        return;
    if (count > 0 && (caller->received += (size_t)count) < sizeof caller->claim)
        return;
    if (count > 0 && judge(server, caller))
        caller->socket = -1;
    hang_up(&caller->socket);
}

bool rendezvous_server_serve(RendezvousServer *server, double deadline) {
    const int size = server->own.size, room = caller_room(server);
    struct pollfd *polls = server->polls;
    while (server->absent && monotonic_seconds() < deadline) {
        // Only the sockets that are open, since poll() refuses a list beyond the limit on files.
        int count = 0;
        for (int rank = 1; rank < size; rank++) {
            if (server->seats[rank].socket >= 0)
                polls[count++] = (struct pollfd){server->seats[rank].socket, POLLIN};
        }
        for (int i = 0; i < room; i++) {
            if (server->callers[i].socket >= 0)
                polls[count++] = (struct pollfd){server->callers[i].socket, POLLIN};
        }
        polls[count++] = (struct pollfd){server->listener, POLLIN};
        if (!poll_until(polls, count, deadline))
            break;
        const struct pollfd *next = polls;
        for (int rank = 1; rank < size; rank++) { // a seated rank has nothing to say
            if (server->seats[rank].socket >= 0 && next++->revents)
                unseat(server, rank);
        }
        for (int i = 0; i < room; i++) {
            if (server->callers[i].socket >= 0 && next++->revents)
                hear(server, &server->callers[i]);
        }
        // A round looks at every socket, so a large job's callers are taken in batches.
        for (int batch = next->revents ? 1 + size / 16 : 0; batch && challenge_next(server);)
            batch--;
    }
    return !server->absent;
}

void rendezvous_server_broadcast(RendezvousServer *server, SessionMessage letter) {
    for (int rank = 1; rank < server->own.size; rank++) {
        Session *seat = &server->seats[rank];
        if (seat->socket < 0)
            continue;
        setsockopt(seat->socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){UNACKNOWLEDGED_MILLISECONDS},
                   sizeof(int));
        if (!session_send(seat, letter))
            unseat(server, rank);
    }
}

void rendezvous_server_close(RendezvousServer *server) {
    for (int rank = 0; rank < server->own.size; rank++)
        hang_up(&server->seats[rank].socket);
    for (int i = 0; i < caller_room(server); i++)
        hang_up(&server->callers[i].socket);
    close(server->listener);
    free(server->seats);
    free(server->callers);
    free(server->polls);
    *server = (RendezvousServer){0};
}
