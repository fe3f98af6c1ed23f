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

static int caller_room(const Door *door) {
    return CALLERS_A_RANK * door->own.size + SPARE_CALLERS;
}

Door door_open(int listener, Credentials own) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    Door door = {listener, own, allocate((size_t)own.size, sizeof(Session)), own.size - 1};
    door.callers = allocate((size_t)caller_room(&door), sizeof(Caller));
    door.polls = allocate((size_t)own.size + (size_t)caller_room(&door), sizeof(struct pollfd));
    for (int rank = 0; rank < own.size; rank++)
        door.seats[rank].socket = -1;
    for (int i = 0; i < caller_room(&door); i++)
        door.callers[i].socket = -1;
    return door;
}

static void hang_up(int *socket) {
    if (*socket >= 0)
        close(*socket);
    *socket = -1;
}

static void unseat(Door *door, int rank) {
    hang_up(&door->seats[rank].socket);
    door->absent++;
}

static Caller *place_for_caller(const Door *door) {
    Caller *oldest = door->callers;
    for (Caller *c = door->callers; c < door->callers + caller_room(door); c++) {
        if (c->socket < 0)
            return c;
        oldest = c->call < oldest->call ? c : oldest;
    }
    hang_up(&oldest->socket);
    return oldest;
}

// False if nobody was waiting.
static bool challenge_next(Door *door) {
    const int socket = accept4(door->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0 && (errno == EMFILE || errno == ENFILE)) {
        snprintf(door->last_refusal, sizeof door->last_refusal,
                 "rank 0 may open no more files (see ulimit -n)");
        usleep(10000);
    }
    if (socket < 0)
        return false;
    Caller *caller = place_for_caller(door);
    *caller = (Caller){socket, ++door->calls, {SESSION_PROTOCOL}};
    entropy_fill(caller->challenge.nonce, sizeof caller->challenge.nonce);
    if (!send_at_once(socket, &caller->challenge, sizeof caller->challenge))
        hang_up(&caller->socket);
    return true;
}

// Returns whether the caller has got a seat.
static bool judge(Door *door, const Caller *caller) {
    const uint32_t rank = ntohl(caller->claim.rank), size = ntohl(caller->claim.size);
    Session session =
        session_begin(caller->socket, door->own.secret, &caller->challenge, &caller->claim);
    char *refusal = door->last_refusal;
    const size_t room = sizeof door->last_refusal;
    if (!macs_equal(caller->claim.proof, session_proof(&session))) {
        snprintf(refusal, room, "it did not know the secret");
        send_at_once(caller->socket, &(SealedLetter){0}, sizeof(SealedLetter));
        return false;
    }
    if (size != (uint32_t)door->own.size) {
        snprintf(refusal, room, "rank %u has WORLD_SIZE=%u, but rank 0 has %d", rank, size,
                 door->own.size);
    } else if (rank == 0 || rank >= size || door->seats[rank].socket >= 0) {
        snprintf(refusal, room, "RANK=%u is taken", rank);
    } else {
        if (!session_send(&session, (Letter){LETTER_ADMITTED}))
            return false;
        door->seats[rank] = session;
        door->absent--;
        return true;
    }
    Letter letter = {LETTER_REFUSED};
    snprintf(letter.body, sizeof letter.body, "%s", refusal);
    session_send(&session, letter);
    return false;
}

static void hear(Door *door, Caller *caller) {
    const ssize_t count = recv(caller->socket, (char *)&caller->claim + caller->received,
                               sizeof caller->claim - caller->received, MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN)
        return;
    if (count > 0 && (caller->received += (size_t)count) < sizeof caller->claim)
        return;
    if (count > 0 && judge(door, caller))
        caller->socket = -1;
    hang_up(&caller->socket);
}

bool door_serve(Door *door, double deadline) {
    const int size = door->own.size, room = caller_room(door);
    struct pollfd *polls = door->polls;
    while (door->absent && monotonic_seconds() < deadline) {
        // Only the sockets that are open, since poll() refuses a list beyond the limit on files.
        int count = 0;
        for (int rank = 1; rank < size; rank++) {
            if (door->seats[rank].socket >= 0)
                polls[count++] = (struct pollfd){door->seats[rank].socket, POLLIN};
        }
        for (int i = 0; i < room; i++) {
            if (door->callers[i].socket >= 0)
                polls[count++] = (struct pollfd){door->callers[i].socket, POLLIN};
        }
        polls[count++] = (struct pollfd){door->listener, POLLIN};
        if (!poll_until(polls, count, deadline))
            break;
        const struct pollfd *next = polls;
        for (int rank = 1; rank < size; rank++) { // a seated rank has nothing to say
            if (door->seats[rank].socket >= 0 && next++->revents)
                unseat(door, rank);
        }
        for (int i = 0; i < room; i++) {
            if (door->callers[i].socket >= 0 && next++->revents)
                hear(door, &door->callers[i]);
        }
        // A round looks at every socket, so a large job's callers are taken in batches.
        for (int batch = next->revents ? 1 + size / 16 : 0; batch && challenge_next(door);)
            batch--;
    }
    return !door->absent;
}

void door_tell_all(Door *door, Letter letter) {
    for (int rank = 1; rank < door->own.size; rank++) {
        Session *seat = &door->seats[rank];
        if (seat->socket < 0)
            continue;
        setsockopt(seat->socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){UNACKNOWLEDGED_MILLISECONDS},
                   sizeof(int));
        if (!session_send(seat, letter))
            unseat(door, rank);
    }
}

void door_close(Door *door) {
    for (int rank = 0; rank < door->own.size; rank++)
        hang_up(&door->seats[rank].socket);
    for (int i = 0; i < caller_room(door); i++)
        hang_up(&door->callers[i].socket);
    close(door->listener);
    free(door->seats);
    free(door->callers);
    free(door->polls);
    *door = (Door){0};
}
