// Finds a proxy: a smaller model that exercises the same code. It keeps every kind of layer, the
// sharing of indexers, and the router's top-k and groups. DSA's top-k stays below train.seq_len.
#pragma once

#include "tools/plan/cuts.h"

// Plans the largest proxy within the budget. Its recipe lists the differences from the original.
// Settings from the command line are kept. Free the plan even if this fails.
bool proxy_find(Plan *plan, const Draft *draft, const Budget *budget, Error *error);
