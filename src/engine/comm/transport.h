// The interface for moving bytes between ranks, which MPI and NCCL implement. An exchange is a
// batch of point-to-point sends and receives, like an NCCL group call. The rules are NCCL's:
//
// - The messages of an exchange start together, and finish in any order.
// - There are no tags. Messages between two ranks on one channel are matched in the order in which
//   they were added, and both sides know their sizes.
// - A send might not finish until its receive has started.
// - An exchange might not start until earlier ones on the same channel and group have finished.
// - Starting an exchange may block until the other ranks start theirs. So there must be one global
//   order of all exchanges, across channels, and every rank must start its exchanges in that order.
// - A rank must start the exchange that it has opened before it opens another.
//
// No call returns an error. A transport that loses a peer waits for the watchdog to end the
// process.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

// A process group: `size` ranks, which are first, first + stride, and so on.
typedef struct {
    int first, stride, size;
    int index; // this rank's index in the group
} ProcessGroup;

static inline int group_rank(ProcessGroup group, int index) {
    return group.first + index * group.stride;
}

// A channel is an independent stream of exchanges, so traffic on different channels can overlap.
// CHANNEL_HOST carries host memory, and the others carry device memory.
typedef enum {
    CHANNEL_HOST,
    CHANNEL_MODEL,     // tensor, context and expert parallelism
    CHANNEL_WEIGHTS,   // data-parallel all-gathers of weights
    CHANNEL_GRADIENTS, // data-parallel reduce-scatters of gradients
    CHANNEL_FORWARD,   // activations between pipeline stages
    CHANNEL_BACKWARD,  // gradients between pipeline stages
} Channel;

typedef struct {
    int rank;
    bool sends;
    void *data;
    int64_t bytes; // always positive
} P2pMessage;

enum { NO_RANK = -1 };

// The state that a rank publishes to its watchdog thread; see engine/comm/bootstrap/watchdog.h.
typedef struct {
    atomic_llong progress_counter; // incremented by each op, copy and completed wait
    atomic_int awaited;            // a rank that the host is now waiting for
    atomic_int unreachable;        // a rank to or from which a message has failed
    _Atomic double timeout;        // in seconds; 0 until the watchdog starts

    // The GPU waits asynchronously, so the host may block on the GPU in any later CUDA call.
    atomic_int gpu_awaited;        // a rank that the GPU is waiting for
    _Atomic(const char *) failure; // a one-line description of this rank's failure
} RankHealth;

#define RANK_IDLE \
    { .awaited = NO_RANK, .unreachable = NO_RANK, .gpu_awaited = NO_RANK }

typedef struct Transport Transport;

struct Transport {
    int rank, size;
    int (*open)(Transport *, Channel, ProcessGroup); // returns the handle that the next three take
    void (*add)(Transport *, int handle, P2pMessage);
    void (*start)(Transport *, int handle);
    void (*wait)(Transport *, int handle);
    RankHealth health;

    // Optional. All ranks of a group call it before the group's first exchange on a device channel.
    void (*connect)(Transport *, Channel, ProcessGroup);

    Transport *gpus; // on GPUs, the transport of the device channels; may be this transport
};

static inline Transport *transport_for(Transport *transport, Channel channel) {
    return transport->gpus && channel != CHANNEL_HOST ? transport->gpus : transport;
}
