// A mock of NCCL's sends and receives over TCP. It uses the loopback address, unless
// NCCL_SOCKET_IFNAME names an interface.
//
// It behaves as adversely as NCCL's manual allows. ncclGroupEnd() blocks until the peers reach the
// same group. A receive buffer then holds NaN until something waits for the stream, and no buffer
// may be modified before that wait.
#pragma once

#include <stdbool.h>

typedef struct {
    int connections; // the total so far, counting each direction, peer and communicator

    // Fault injection: with either flag, launches on GPU memory never complete. `fails` also sets
    // an asynchronous error.
    bool loses, fails;
} NcclEmulation;

NcclEmulation *nccl_emulation(void);
