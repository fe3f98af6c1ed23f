// The groups in which a layout's ranks exchange tensors, beside those that it names itself.
#pragma once

#include "engine/comm/comm.h"
#include "engine/parallel/layout.h"

// The expert ranks that have this one's place in their domains, and those of its own domain.
Group across_domains(const Layout *layout);
Group within_domain(const Layout *layout);

// A sender and its receiver, one of which is this rank. Each direction of each link is a group of
// its own, so that no send holds up a receive.
Group pipeline_link(const Layout *layout, bool forward, bool sends);

// Collective. Has the transport set up all that a step will use, and take the memory for it.
void groups_connect(const Layout *layout, Comm *comm);
