// A rank's place in the job. From the fastest-changing, ranks are numbered by tensor, context, data
// and pipeline place, so the ranks that talk most are neighbours.
#pragma once

#include "engine/comm/comm.h"
#include "engine/parallel/model_chunks.h"

typedef struct {
    Group world, stage, pipeline;
    Group tensor;   // divide a layer's heads
    Group sequence; // tensor x context: divide the same sequences
    Group data;     // have other sequences
    Group experts;  // divide a layer's experts

    // Have the same part of a tensor-parallel matrix, and the same experts.
    Group tensor_replicas, expert_replicas;

    int domain;    // consecutive expert ranks with fast links; it divides their number
    Chunks chunks; // chunk c is on stage c % stages; if none are given, only `count` is set
    bool chunks_given;
} Layout;

// Sets the process groups and the domain. layout_create() checks the sizes, and then calls this.
void layout_place(Layout *layout, const ParallelSettings *p, int rank, int ranks, int host_ranks);

bool layout_has_block(const Layout *layout, int64_t block);

// The sizes of its axes, in words. The caller frees it.
char *layout_describe(const Layout *layout);

// The expert ranks that have this one's place in their domains, and those of its own domain.
Group across_domains(const Layout *layout);
Group within_domain(const Layout *layout);

// A sender and its receiver, one of which is this rank. Each direction of each link is a group of
// its own, so that no send holds up a receive.
Group pipeline_link(const Layout *layout, bool forward, bool sends);

// Collective. Has the transport set up all that a step will use, and take the memory for it.
void groups_connect(const Layout *layout, Comm *comm);
