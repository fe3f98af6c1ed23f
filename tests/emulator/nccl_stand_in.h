// A stand-in for NCCL's sends and receives, over TCP. It uses the loopback address, unless
// NCCL_SOCKET_IFNAME names an interface.
//
// It takes every liberty that NCCL's manual gives. ncclGroupEnd() blocks until the peers have come
// to the same group. From then on a receive's memory holds NaN, until something waits for the
// stream; by then no buffer may have changed.
#pragma once

#include <stdbool.h>

typedef struct {
    int connections; // so far, counting each direction to each peer on each communicator

    // Planted faults: launches on the GPU's memory never end, and the second also gives an error.
    bool loses, fails;
} NcclEmulation;

NcclEmulation *nccl_emulation(void);
