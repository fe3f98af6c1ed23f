// The mock NCCL's sends and receives, and its group calls.
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/util.h"
#include "emulator/emulator.h"
#include "emulator/nccl_comm.h"
#include "emulator/nccl_mock.h"
#include "emulator/streams.h"

enum { POISON = 0xFF };

typedef struct {
    bool sends;
    int peer;
    char *buffer;
    size_t bytes;
    char *copy; // points into a PeerBuffer
} Operation;

// Precedes the data that a group sends to a peer. Each field is a hash of the message sizes in
// order.
typedef struct {
    uint64_t receives, sends;
} SizeHeader;

// All the bytes that a group sends to, or receives from, one peer.
typedef struct {
    char *bytes;
    size_t size, moved;
} PeerBuffer;

typedef struct {
    Deferred deferred;
    ncclComm_t comm;
    cudaStream_t stream;
    bool on_device;
    Operation *operations;
    size_t count;
    SizeHeader headers[MAX_PEERS];
    PeerBuffer wires[MAX_PEERS][2]; // indexed by [peer][is a send]
} Batch;

static _Thread_local int depth;
static _Thread_local Batch *open_batch;

NcclEmulation *nccl_emulation(void) {
    static NcclEmulation emulation;
    return &emulation;
}

static bool overlap(const Operation *a, const Operation *b) {
    return (uintptr_t)a->buffer < (uintptr_t)b->buffer + b->bytes &&
           (uintptr_t)b->buffer < (uintptr_t)a->buffer + a->bytes;
}

static ncclResult_t add(Operation new, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    const bool on_device = emulator_on_device(new.buffer, new.bytes);
    RULE(type == ncclUint8, "only bytes are emulated");
    RULE(!comm->finalized, "a communicator is used after ncclCommFinalize");
    RULE(new.peer >= 0 && new.peer < comm->size &&new.peer != comm->rank, "peer %d is out of range",
         new.peer);
    RULE(on_device || emulator_pinned(new.buffer, new.bytes),
         "NCCL is given memory that the GPU cannot reach");
    RULE(!on_device || stream_follows_compute(stream),
         "NCCL's stream has not waited for the compute that came before");
    ncclGroupStart();
    if (!open_batch) {
        open_batch = allocate(1, sizeof *open_batch);
        *open_batch = (Batch){.comm = comm, .stream = stream};
    }
    Batch *b = open_batch;
    RULE(b->comm == comm && b->stream == stream,
         "only groups on one communicator and stream are emulated");
    for (const Operation *o = b->operations; o && o < b->operations + b->count; o++)
        RULE((o->sends && new.sends) || !overlap(o, &new), "a receive overlaps another buffer");
    b->operations = reallocate(b->operations, b->count + 1, sizeof new);
    b->operations[b->count++] = new;
    b->on_device |= on_device;
    nccl_emulation()->connections += !comm->connected[new.peer][new.sends];
    comm->connected[new.peer][new.sends] = true;
    return ncclGroupEnd();
}

ncclResult_t ncclSend(const void *buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return add((Operation){true, peer, (char *)buffer, count}, type, comm, stream);
}

ncclResult_t ncclRecv(void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return add((Operation){false, peer, buffer, count}, type, comm, stream);
}

static void pack(Batch *b) {
    size_t used[MAX_PEERS][2] = {0};
    for (const Operation *o = b->operations; o < b->operations + b->count; o++) {
        uint64_t *hash = o->sends ? &b->headers[o->peer].sends : &b->headers[o->peer].receives;
        *hash = *hash * 1000003 + o->bytes + 1;
        b->wires[o->peer][o->sends].size += o->bytes;
    }
    for (int peer = 0; peer < b->comm->size; peer++) {
        const SizeHeader *header = &b->headers[peer];
        for (int sends = 0; (header->sends || header->receives) && sends < 2; sends++) {
            PeerBuffer *wire = &b->wires[peer][sends];
            wire->size += used[peer][sends] = sizeof *header;
            wire->bytes = memcpy(allocate(wire->size, 1), header, sizeof *header);
        }
    }
    emulator_open_memory();
    for (Operation *o = b->operations; o < b->operations + b->count; o++) {
        o->copy = b->wires[o->peer][o->sends].bytes + used[o->peer][o->sends];
        used[o->peer][o->sends] += o->bytes;
        if (o->sends)
            memcpy(o->copy, o->buffer, o->bytes);
        else
            memset(o->buffer, POISON, o->bytes);
    }
    emulator_close_memory();
}

// Moves as many bytes as the socket allows. Returns false if the peer has disconnected.
static bool advance(Batch *b, int peer, bool sends) {
    PeerBuffer *wire = &b->wires[peer][sends];
    const int socket = b->comm->sockets[peer];
    if (wire->moved == wire->size)
        return true;
    char *rest = wire->bytes + wire->moved;
    const ssize_t count = sends ? send(socket, rest, wire->size - wire->moved, MSG_NOSIGNAL)
                                : recv(socket, rest, wire->size - wire->moved, 0);
    if (count <= 0)
        return count < 0 && errno == EAGAIN;
    wire->moved += (size_t)count;
    const SizeHeader mirrored = {b->headers[peer].sends, b->headers[peer].receives};
    RULE(sends || wire->moved < sizeof mirrored || !memcmp(wire->bytes, &mirrored, sizeof mirrored),
         "the sends and receives of ranks %d and %d differ in number or size", b->comm->rank, peer);
    return true;
}

static bool move(Batch *b) {
    for (;;) {
        struct pollfd polls[MAX_PEERS];
        nfds_t count = 0;
        for (int peer = 0; peer < b->comm->size; peer++) {
            if (!advance(b, peer, true) || !advance(b, peer, false))
                return false;
            const PeerBuffer *in = &b->wires[peer][false], *out = &b->wires[peer][true];
            const int events =
                (in->moved < in->size ? POLLIN : 0) | (out->moved < out->size ? POLLOUT : 0);
            if (events)
                polls[count++] = (struct pollfd){b->comm->sockets[peer], (short)events};
        }
        if (!count)
            return true;
        poll(polls, count, -1);
    }
}

static bool is_poison(const char *bytes, size_t count) {
    return !count || (*bytes == (char)POISON && memcmp(bytes, bytes + 1, count - 1) == 0);
}

static void deliver(Deferred *deferred) {
    Batch *b = (Batch *)deferred;
    for (const Operation *o = b->operations; o < b->operations + b->count; o++) {
        RULE(o->sends ? memcmp(o->buffer, o->copy, o->bytes) == 0 : is_poison(o->buffer, o->bytes),
             "the buffer of a %s was written before anything waited for it",
             o->sends ? "send" : "receive");
        if (!o->sends)
            memcpy(o->buffer, o->copy, o->bytes);
    }
    for (int peer = 0; peer < b->comm->size; peer++) {
        free(b->wires[peer][false].bytes);
        free(b->wires[peer][true].bytes);
    }
    b->comm->unfinished--;
    free(b->operations);
    free(b);
}

ncclResult_t ncclGroupStart(void) {
    depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    RULE(depth > 0, "ncclGroupEnd has no ncclGroupStart");
    if (--depth || !open_batch)
        return ncclSuccess;
    Batch *b = open_batch;
    ncclComm_t comm = b->comm;
    const NcclEmulation *injected = nccl_emulation();
    int gpu;
    open_batch = NULL;
    comm_enter(comm);
    RULE(cudaGetDevice(&gpu) == cudaSuccess && gpu == comm->gpu,
         "a communicator is used from another GPU");
    pack(b);
    if (comm->state == ncclSuccess && (!move(b) || (b->on_device && injected->fails)))
        comm->state = nccl_refuse(ncclRemoteError, "connection closed by remote peer");
    if (comm->state == ncclSuccess && !(b->on_device && injected->loses))
        b->deferred.end = deliver;
    comm->unfinished++;
    stream_defer(b->stream, &b->deferred);
    comm_exit(comm);
    return ncclSuccess;
}
