// A smaller model that shows the same faults: it keeps every kind of layer, the indexer's sharing,
// the router's top-k and groups, and sparse attention that is sparse.
#pragma once

#include "tools/plan/cuts.h"

// Plans the largest proxy within the budget. Its recipe lists how it differs. What the draft's
// command line gives stays as it is. Free the plan whether or not this succeeds.
bool proxy_find(Plan *plan, const Draft *draft, const Budget *budget, Error *error);
