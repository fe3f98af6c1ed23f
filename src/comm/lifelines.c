#include "comm/lifelines.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/util.h"

enum { MOST_ADDRESSES = 32, POLL_MILLISECONDS = 100 };
static const double PATIENCE_SECONDS = 15;

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

// Sent through the transport. The two random numbers tell each end that the other is of this job.
typedef struct {
    uint64_t challenge, answer;
    int count;
    Address addresses[MOST_ADDRESSES];
} Invitation;

typedef struct {
    uint64_t challenge;
    int64_t rank;
} Greeting;

static socklen_t size_of(const Address *address) {
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

static in_port_t *port_of(Address *address) {
    return address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port;
}

// Fills in the port. Returns the socket, or -1.
static int listen_at(Address *address) {
    const int listener =
        socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    socklen_t size = size_of(address);
    if (listener < 0)
        return -1;
    if (address->any.sa_family == AF_INET6)
        setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(listener, &address->any, size) == 0 && listen(listener, SOMAXCONN) == 0 &&
        getsockname(listener, &address->any, &size) == 0)
        return listener;
    close(listener);
    return -1;
}

static void list_addresses(Invitation *invitation, in_port_t port) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *i = all; i && invitation->count < MOST_ADDRESSES; i = i->ifa_next) {
        Address address = {.any.sa_family = i->ifa_addr ? i->ifa_addr->sa_family : AF_UNSPEC};
        if (!i->ifa_addr ||
            (address.any.sa_family != AF_INET && address.any.sa_family != AF_INET6) ||
            !(i->ifa_flags & IFF_UP) || i->ifa_flags & IFF_LOOPBACK)
            continue;
        memcpy(&address, i->ifa_addr, size_of(&address));
        *port_of(&address) = port;
        if (address.any.sa_family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
            invitation->addresses[invitation->count++] = address;
    }
    freeifaddrs(all);
}

static int invite(Invitation *invitation, bool loopback) {
    Address address = {.v6.sin6_family = AF_INET6};
    int listener = loopback ? -1 : listen_at(&address);
    if (listener < 0) {
        address = (Address){.v4 = {AF_INET, 0, {htonl(loopback ? INADDR_LOOPBACK : INADDR_ANY)}}};
        listener = listen_at(&address);
    }
    if (listener < 0 || getentropy(&invitation->challenge, sizeof(uint64_t)) != 0 ||
        getentropy(&invitation->answer, sizeof(uint64_t)) != 0)
        return listener;
    if (loopback)
        invitation->addresses[invitation->count++] = address;
    else
        list_addresses(invitation, *port_of(&address));
    return listener;
}

// A rank calls on all the addresses at once, and only its first call is answered.
static bool admit(int listener, const Invitation *invitation, int *sockets, int ranks) {
    const int caller = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (caller < 0)
        return false;
    Greeting greeting;
    setsockopt(caller, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 2},
               sizeof(struct timeval));
    if (recv(caller, &greeting, sizeof greeting, MSG_WAITALL) == sizeof greeting &&
        greeting.challenge == invitation->challenge && greeting.rank > 0 && greeting.rank < ranks &&
        sockets[greeting.rank] < 0 &&
        send(caller, &invitation->answer, sizeof(uint64_t), MSG_NOSIGNAL) == sizeof(uint64_t)) {
        sockets[greeting.rank] = caller;
        return true;
    }
    close(caller);
    return false;
}

static bool admit_all(int listener, const Invitation *invitation, int *sockets, int ranks) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    int admitted = 1;
    for (const double start = monotonic_seconds();
         invitation->count && admitted < ranks && monotonic_seconds() - start < PATIENCE_SECONDS;) {
        poll(&(struct pollfd){listener, POLLIN}, 1, POLL_MILLISECONDS);
        admitted += admit(listener, invitation, sockets, ranks);
    }
    return admitted == ranks;
}

// Takes a call one step further. Returns whether it has been answered; a failed one is closed.
static bool follow(struct pollfd *call, const Invitation *invitation, int rank) {
    const Greeting greeting = {invitation->challenge, rank};
    uint64_t answer;
    if (call->events == POLLIN) {
        if (recv(call->fd, &answer, sizeof answer, 0) == sizeof answer &&
            answer == invitation->answer)
            return true;
    } else if (send(call->fd, &greeting, sizeof greeting, MSG_NOSIGNAL) == sizeof greeting) {
        call->events = POLLIN;
        return false;
    }
    close(call->fd);
    call->fd = -1;
    return false;
}

// Returns the socket, or -1.
static int call_leader(const Invitation *invitation, int rank) {
    struct pollfd calls[MOST_ADDRESSES];
    const int count = invitation->count;
    for (int i = 0; i < count; i++) {
        const Address *address = &invitation->addresses[i];
        calls[i] = (struct pollfd){
            socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), POLLOUT};
        if (calls[i].fd >= 0)
            (void)!connect(calls[i].fd, &address->any,
                           size_of(address)); // a failure shows in poll()
    }
    int answered = -1, open = count;
    for (const double start = monotonic_seconds();
         answered < 0 && open && monotonic_seconds() - start < PATIENCE_SECONDS;) {
        poll(calls, (nfds_t)count, POLL_MILLISECONDS);
        open = 0;
        for (int i = 0; i < count; i++) {
            if (answered < 0 && calls[i].fd >= 0 && calls[i].revents &&
                follow(&calls[i], invitation, rank))
                answered = calls[i].fd;
            open += calls[i].fd >= 0;
        }
    }
    for (int i = 0; i < count; i++) {
        if (calls[i].fd >= 0 && calls[i].fd != answered)
            close(calls[i].fd);
    }
    return answered;
}

static int *connect_by(Comm *comm, bool loopback) {
    int *sockets = allocate((size_t)comm->size, sizeof *sockets);
    memset(sockets, -1, (size_t)comm->size * sizeof *sockets);
    Invitation invitation = {0};
    const int listener = comm->rank == 0 ? invite(&invitation, loopback) : -1;
    comm_broadcast(comm, 0, &invitation, sizeof invitation);
    const bool ok = comm->rank == 0 ? admit_all(listener, &invitation, sockets, comm->size)
                                    : (sockets[0] = call_leader(&invitation, comm->rank)) >= 0;
    if (listener >= 0)
        close(listener);
    if (comm_max(comm, !ok) == 0)
        return sockets;
    lifelines_close(sockets, comm->size);
    return NULL;
}

// Ranks on one host open no port to the network, unless they are in containers that only share a
// name.
int *lifelines_connect(Job *job) {
    int *sockets = job_host_block(job) == job->comm.size ? connect_by(&job->comm, true) : NULL;
    return sockets ? sockets : connect_by(&job->comm, false);
}

void lifelines_close(int *sockets, int count) {
    for (int i = 0; sockets && i < count; i++) {
        if (sockets[i] >= 0)
            close(sockets[i]);
    }
    free(sockets);
}
