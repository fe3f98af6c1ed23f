// Finds a proxy: a smaller model that exercises the same code as the original. It keeps every kind
// of layer, the pattern in which layers share a DSA indexer, and the router's top-k and expert
// groups. The indexer's top-k stays below train.seq_len, so that attention is still sparse.
#pragma once

#include "tools/plan/cuts.h"

// Plans the largest proxy within the budget. Its recipe lists the differences from the original.
// Settings from the command line are kept. Free the plan even if this fails.
bool proxy_find(Plan *plan, const Draft *draft, const Budget *budget, Error *error);
