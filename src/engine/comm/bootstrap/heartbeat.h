// A TCP connection from each rank to rank 0, apart from the transport: once a rank has died, MPI
// may hang or crash in any other.
#pragma once

#include "engine/comm/job.h"

// Collective. Returns a socket for each rank, or -1 where this one has no line to it; the caller
// frees the list. If any rank cannot connect, there are no lines at all, and it returns NULL.
int *heartbeat_connect(Job *job);

void heartbeat_close(int *sockets, int count);
