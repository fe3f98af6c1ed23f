// A smaller model that shows the same faults: it keeps every kind of layer, the indexer's sharing,
// the router's top-k and groups, and sparse attention that is sparse.
#pragma once

#include "tools/plan/plan.h"

typedef struct {
    int64_t parameters; // 0 for any number
    bool memory;        // whether it must fit the hardware
    const Hardware *hardware;
    const char *hardware_name; // for the recipe; NULL for the machine that it runs on
    int64_t devices;           // 0 for the fewest that the command line's layout needs
} Budget;

// Plans the largest proxy within the budget. Its recipe lists how it differs. What the draft's
// command line gives stays as it is. Free the plan whether or not this succeeds.
bool proxy_find(Plan *plan, const Draft *draft, const Budget *budget, Error *error);
