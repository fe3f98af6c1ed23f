// Small collectives on host memory. Each rank of the group calls them, in the same order, and they
// return when that rank's part is done.
#pragma once

#include <jansson.h>
#include <stddef.h>

#include "base/error.h"
#include "engine/comm/comm.h"

// These are between a pair of the world's ranks.
void comm_send(Comm *comm, int rank, const void *data, int64_t bytes);
void comm_receive(Comm *comm, int rank, void *data, int64_t bytes);

typedef enum { ALL_REDUCE_SUM, ALL_REDUCE_MAX } ReduceOp;

// Leaves every rank with the same bits.
void comm_all_reduce(Comm *comm, Group group, ReduceOp reduce_op, double *values, int64_t count);

// `all` has `bytes` for each member, and comes in with this rank's filled in.
void comm_all_gather(Comm *comm, Group group, void *all, int64_t bytes);

// From the member at place `root` to the others.
void comm_broadcast_in_group(Comm *comm, Group group, int root, void *data, int64_t bytes);

// The rest are over the whole world. They all go along one tree, but for a broadcast from another
// rank than 0, since each pair of ranks that talks costs NCCL time to connect, and GPU memory.

// As comm_all_gather(), in more steps.
void comm_all_gather_world(Comm *comm, void *all, int64_t bytes);

double comm_all_reduce_max(Comm *comm, double value);

static inline void comm_barrier(Comm *comm) {
    comm_all_reduce_max(comm, 0);
}

void comm_broadcast(Comm *comm, int from_rank, void *data, int64_t bytes);

// A copy of that rank's text, which the caller frees. The others' is not read.
char *comm_broadcast_text(Comm *comm, int from_rank, const char *text);

// Appends the items of every other rank's array to rank 0's, in their order.
void comm_gather_json(Comm *comm, json_t *array);

// The first of the ranks with the greatest claim.
int comm_argmax(Comm *comm, int value);

// Gives every rank the gravest of their verdicts, and with it the first such rank's error. A
// verdict of 0 is success, and needs no error.
int comm_sync_error(Comm *comm, int severity, Error *error);

// Whether all succeeded.
static inline bool comm_all_ok(Comm *comm, bool ok, Error *error) {
    return comm_sync_error(comm, !ok, error) == 0 && ok;
}
