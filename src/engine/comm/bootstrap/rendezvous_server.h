// Where rank 0 admits the others; see engine/comm/bootstrap/session.h. It waits for no one caller,
// so strangers and silent connections hold nobody up.
#pragma once

#include "engine/comm/bootstrap/session.h"

typedef struct Caller Caller;

typedef struct {
    int listener;
    Credentials own;
    Session *seats; // for each rank; the socket is -1 while it is absent, and for rank 0
    int absent;
    char last_refusal[128];

    Caller *callers;
    int64_t calls;
    struct pollfd *polls;
} Door;

// It takes over the listener.
Door door_open(int listener, Credentials own);

// Returns whether every rank has its seat. One that hangs up loses it, and may come again.
bool door_serve(Door *door, double deadline);

// A rank that cannot be told loses its seat.
void door_tell_all(Door *door, Letter letter);

// Also closes the sockets that are still in the seats.
void door_close(Door *door);
