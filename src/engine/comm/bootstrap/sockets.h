// TCP, over IPv4 or IPv6. Sockets do not block, and deadlines are in monotonic_seconds().
#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

enum { MAX_ADDRESSES = 32 };

typedef struct {
    int count;
    Address items[MAX_ADDRESSES];
} AddressList;

// Leaves out other families, and whatever does not fit. `address` may be NULL.
void addresses_add(AddressList *list, const struct sockaddr *address, int port);

int address_port(const Address *address);

// These return a socket, or -1 with errno set. Port 0 is any that is free, and is filled in.
int listen_at(Address *address);
int listen_everywhere(int *port);
int start_connecting(const Address *address);

// Returns whether any is ready.
bool poll_until(struct pollfd *polls, int count, double deadline);

// For messages that are far smaller than a socket's buffer.
bool send_at_once(int socket, const void *data, size_t size);

// On failure errno says why: ETIMEDOUT at the deadline, and ECONNRESET if the other end has closed.
bool receive_by(int socket, void *data, size_t size, double deadline);
