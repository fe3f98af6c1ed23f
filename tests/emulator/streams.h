// Streams other than the compute stream, for the stand-in for NCCL.
//
// Work on them ends as late as it may: when the host or the compute stream waits for it.
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

typedef struct Deferred Deferred;

struct Deferred {
    void (*end)(Deferred *); // with the GPU's memory open; NULL for work that never ends
    Deferred *next;
};

void stream_defer(cudaStream_t stream, Deferred *work);

// Whether it has been made to wait for all the work that the compute stream has had.
bool stream_follows_compute(cudaStream_t stream);
