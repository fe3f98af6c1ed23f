// Streams other than the compute stream, which the mock NCCL uses.
//
// Their work completes as late as possible: when the host or the compute stream waits for it.
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>

typedef struct Deferred Deferred;

struct Deferred {
    void (*end)(Deferred *); // runs with GPU memory accessible; NULL if the work never completes
    Deferred *next;
};

void stream_defer(cudaStream_t stream, Deferred *work);

// Returns whether the stream has waited for all the work so far on the compute stream.
bool stream_follows_compute(cudaStream_t stream);
