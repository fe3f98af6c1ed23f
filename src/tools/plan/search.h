// The fastest layouts, recomputation and micro-batch that fit, by the forecast.
#pragma once

#include "tools/plan/plan.h"

enum { MAX_FINALISTS = 5 };

typedef struct {
    Draft draft;
    Plan plan;
} Finalist;

typedef struct {
    Finalist finalists[MAX_FINALISTS]; // fastest first; if none fits, the one that is nearest to it
    int count;
    int tried;
} Search;

// `recipe` is the draft's. The global batch stays, and so does all that the command line gives. It
// plans at most `budget` candidates, and stops within about 20 seconds. Free the search in any
// case.
bool search_layouts(Search *search, const Draft *draft, const Recipe *recipe,
                    const Hardware *hardware, int budget, Error *error);
void search_free(Search *search);

enum { USUAL_SEARCH_BUDGET = 600 };
