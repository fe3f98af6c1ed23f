// Takes tokens to the ranks that have their experts, and the results back.
//
// A token crosses to each other domain at most once, to the rank that has its own rank's place
// there. That rank hands it on, once to each rank of the domain that needs it. Results come back
// the same way, and are summed at each hop.
//
// Buffers have fixed sizes. A round is as many of each rank's tokens as are sure to fit: nearly
// always all of them.
#pragma once

#include "engine/parallel/layout.h"
#include "engine/parallel/p2p.h"

typedef struct {
    Group group;
    bool between_domains;
    int64_t first_expert, experts_each; // of its members
    int64_t capacity;                   // rows that a rank can send, and receive
} DispatchHop;

enum { MAX_HOPS = 2, MAX_PAYLOADS = 4 };

typedef struct {
    Device *device;
    Comm *comm;
    const ModelConfig *config;
    Group ranks;
    int domain, hop_count;
    DispatchHop hops[MAX_HOPS];
    int64_t tokens, slot_capacity; // a slot is a token at one expert
    int32_t *counts;               // what each rank has for each domain and rank, in this round
    int32_t *offsets;              // to read the device's into
    bool dry_overflow;             // a dry pass then takes two rounds; else its routing is even
    struct {
        int64_t tokens, domain_rows, rank_rows; // a rank's, and its rows for each of those
    } assumed;                                  // in a dry pass, in the place of `counts`
} Dispatcher;

// For `tokens` on each rank.
Dispatcher dispatcher_create(Device *device, Comm *comm, const Layout *layout,
                             const EngineSettings *settings, int64_t tokens);
void dispatcher_free(Dispatcher *dispatcher);

// Of the buffers that reach the experts.
static inline int64_t dispatcher_rows(const Dispatcher *dispatcher) {
    return dispatcher->hops[dispatcher->hop_count - 1].capacity;
}

typedef struct {
    Tensor local;  // a row for each of this rank's tokens
    Tensor remote; // dispatcher_rows() of the same width
} Payload;

#define NO_PAYLOAD ((Payload){.local.data = NULL})

// Its tensors are scratch memory, and it is valid until the next is planned.
typedef struct {
    Dispatcher *dispatcher;
    Range tokens;        // the same on every rank
    int64_t rows, slots; // that reach this rank
    SortChoicesArgs sorted[MAX_HOPS];
    Tensor choices; // I32 [rows, K]: the experts of the rows that have arrived

    // Of the trip under way.
    Payload payloads[MAX_PAYLOADS];
    Tensor forwarded[MAX_PAYLOADS];
    int payload_count;
    Exchange exchange;
    ArenaMark mark, packed; // before the trip's buffers, and before those that a hop sends
} DispatchRound;

// `experts` is I32 [T, K]. The round begins with token `first`.
DispatchRound dispatch_plan(Dispatcher *dispatcher, Tensor experts, int64_t first);

// Fills each cargo's `there`. Between the two the rank is free to compute, if it gives back the
// scratch memory that it takes. The cargoes end with NO_PAYLOAD.
void dispatch_start(DispatchRound *round, const Payload *payloads);
void dispatch_finish(DispatchRound *round);

// Sets the round's rows of each `home` to the sum of what the ranks have for them `there`, and for
// the first cargo its addend, which is optional. It needs an earlier trip out.
void dispatch_combine(DispatchRound *round, const Payload *payloads, Tensor addend);
