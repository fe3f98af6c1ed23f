// Expert parallelism's all-to-alls: dispatch sends tokens to the ranks that have their experts, and
// combine brings the results back.
//
// The all-to-all is hierarchical, as in DeepEP. A domain is a set of ranks with fast links, such as
// NVLink. In the first hop a token goes at most once to each other domain, to the rank whose index
// in that domain equals the sender's. In the second hop, that rank forwards it once to each rank of
// the domain that needs it. Results return along the same path, and are summed at each hop.
//
// Buffers have a fixed size, set by the capacity factor parallel.capacity. One round of dispatch
// sends as many of each rank's tokens as fit, which is nearly always all of them. Tokens that do
// not fit are sent in extra rounds, so no token is dropped.
#pragma once

#include "engine/parallel/layout.h"
#include "engine/parallel/p2p.h"

typedef struct {
    ProcessGroup group;
    bool between_domains;
    // Member i of `group` gets the tokens for `experts_per_bucket` consecutive experts, starting
    // with expert first_expert + i * experts_per_bucket.
    int64_t first_expert, experts_per_bucket;
    int64_t capacity; // the most rows that a rank can send or receive
} DispatchHop;

enum { MAX_HOPS = 2, MAX_PAYLOADS = 4 };

typedef struct {
    Device *device;
    Comm *comm;
    const ModelConfig *config;
    ProcessGroup ranks;
    int domain, hop_count; // the number of ranks in a domain, and of hops (1 or 2)
    DispatchHop hops[MAX_HOPS];
    int64_t tokens, slot_capacity; // a slot is one (token, expert) pair
    int32_t *counts;               // every rank's send counts for this round
    int32_t *offsets;              // a host buffer for the sort's offsets
    bool dry_overflow;             // makes a dry run take two rounds instead of one
    struct {
        int64_t tokens, domain_rows, rank_rows; // a rank's tokens, and rows sent per destination
    } assumed;                                  // the counts that a dry run assumes
} Dispatcher;

// `tokens` is the number of local tokens in a micro-batch.
Dispatcher dispatcher_create(Device *device, Comm *comm, const Layout *layout,
                             const EngineSettings *settings, int64_t tokens);
void dispatcher_free(Dispatcher *dispatcher);

// The capacity, in rows, of the buffers that receive tokens for the local experts.
static inline int64_t dispatcher_rows(const Dispatcher *dispatcher) {
    return dispatcher->hops[dispatcher->hop_count - 1].capacity;
}

typedef struct {
    Tensor local;  // a row for each local token
    Tensor remote; // dispatcher_rows() rows of the same width, on the experts' side
} Payload;

#define NO_PAYLOAD ((Payload){.local.data = NULL})

// One round of dispatch, valid until the next dispatch_plan(). Its tensors are scratch memory.
typedef struct {
    Dispatcher *dispatcher;
    Range tokens;        // the same on every rank
    int64_t rows, slots; // the tokens and the slots that this rank receives
    SortChoicesArgs sorted[MAX_HOPS];
    Tensor choices; // I32 [rows, top-k]: the chosen experts of the received tokens

    // The state of the all-to-all in progress.
    Payload payloads[MAX_PAYLOADS];
    Tensor forwarded[MAX_PAYLOADS]; // each payload's rows between the two hops
    int payload_count;
    Exchange exchange;
    // The scratch memory's position before any buffer was allocated, and before the send buffers
    // were.
    ArenaMark mark, packed;
} DispatchRound;

// Plans the round that begins with token `first`. Every rank of the expert-parallel group must call
// it. `experts` is I32 [local tokens, top-k], and has each token's chosen experts.
DispatchRound dispatch_plan(Dispatcher *dispatcher, Tensor experts, int64_t first);

// The dispatch all-to-all, which fills each payload's `remote`. The list ends with NO_PAYLOAD. The
// caller may compute between the two calls, if it frees the scratch memory that it allocates.
void dispatch_start(DispatchRound *round, const Payload *payloads);
void dispatch_finish(DispatchRound *round);

// The combine all-to-all, which must follow the round's dispatch. It sets the round's rows of each
// `local` to the sum of their `remote` rows. The optional addend is added to the first payload.
void dispatch_combine(DispatchRound *round, const Payload *payloads, Tensor addend);
