// What a way of moving bytes between ranks provides. It asks no more than NCCL gives:
//
// - An exchange is some sends and receives that start together, and end in any order.
// - There are no tags. Messages between two ranks on one channel meet in the order in which they
//   were made, and both sides know their sizes.
// - A send may not end before its receive has started.
// - An exchange may not start before earlier ones with the same channel and group have ended.
// - Starting an exchange may block until the other ranks have started theirs. So all of a job's
//   exchanges, whatever their channels, must fit one order, in which each rank starts its own. That
//   is NCCL's rule for using several communicators at once.
// - A rank opens and starts one exchange at a time.
//
// Nothing fails: a transport that loses a rank waits for the watch to end the process.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

// Ranks first, first + stride, and so on.
typedef struct {
    int first, stride, size;
    int index; // this rank's place among them
} Group;

static inline int group_rank(Group group, int index) {
    return group.first + index * group.stride;
}

// The first carries host memory, and the others the device's.
typedef enum {
    CHANNEL_HOST,
    CHANNEL_MODEL,
    CHANNEL_WEIGHTS,
    CHANNEL_GRADIENTS,
    CHANNEL_FORWARD,
    CHANNEL_BACKWARD,
} Channel;

typedef struct {
    int rank;
    bool sends;
    void *data;
    int64_t bytes; // above 0
} Message;

enum { NO_RANK = -1 };

// What a rank shows its watch, which is another thread; see engine/comm/bootstrap/watchdog.h.
typedef struct {
    atomic_llong on_progress; // rises with each op and copy, and as each wait ends
    atomic_int awaited;       // a rank that the wait under way is for
    atomic_int unreachable;   // a rank that a message has failed with
    _Atomic double timeout;   // seconds; 0 until there is a watch

    // A GPU's waits are queued, and the rank may be held up by them anywhere.
    atomic_int gpu_awaited;        // a rank that the GPU is waiting for
    _Atomic(const char *) failure; // a line on what has gone wrong with this rank
} RankHealth;

#define RANK_IDLE \
    { .awaited = NO_RANK, .unreachable = NO_RANK, .gpu_awaited = NO_RANK }

typedef struct Transport Transport;

struct Transport {
    int rank, size;
    int (*open)(Transport *, Channel, Group); // returns a ticket for the other three
    void (*add)(Transport *, int handle, Message);
    void (*start)(Transport *, int handle);
    void (*wait)(Transport *, int handle);
    RankHealth health;

    // Optional. All of a group's ranks call it before they first use it on a device's channel.
    void (*connect)(Transport *, Channel, Group);

    Transport *gpus; // if the devices are GPUs, it carries their channels; it may be this one
};

static inline Transport *transport_for(Transport *transport, Channel channel) {
    return transport->gpus && channel != CHANNEL_HOST ? transport->gpus : transport;
}
