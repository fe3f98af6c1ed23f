// How many rows go where in a round of dispatch.
#pragma once

#include "engine/parallel/expert_dispatch.h"

// The share of tokens that choose any of `count` consecutive experts, if all choose at random. For
// a router with groups it is an estimate.
double even_share(const ModelConfig *config, int64_t count);

int64_t traffic_table_size(const Dispatcher *dispatcher);

// Agrees on the tokens of a round from `first` on, and fills in every rank's counts for them.
Range traffic_agree(Dispatcher *dispatcher, Tensor experts, int64_t first);

// Rows that this rank sends to a member of the hop's group, and gets from it.
int64_t traffic_to(const Dispatcher *dispatcher, const Hop *hop, int member);
int64_t traffic_from(const Dispatcher *dispatcher, const Hop *hop, int member);

// That this rank's experts get.
int64_t traffic_slots(const Dispatcher *dispatcher);
