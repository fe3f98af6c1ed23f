// The ways to run one recipe on a number of devices, as a grid to search.
#pragma once

#include "run/recipe/draft.h"

typedef enum {
    KNOB_TP,
    KNOB_CP,
    KNOB_PP,
    KNOB_EP,
    KNOB_VP,
    KNOB_MICRO_BATCH,
    KNOB_RECOMPUTE,
    KNOB_SHARD,
    KNOB_COUNT
} Knob;

enum { MAX_POSITIONS = 64, MAX_NEIGHBOURS = 2 * KNOB_COUNT };

typedef struct {
    int64_t values[MAX_POSITIONS]; // rising
    int count;
    bool pinned; // by the command line
} Positions;

typedef struct {
    Draft base;    // with the devices and the global batch made explicit
    Recipe recipe; // shares the memory of the one that it was made from
    int64_t devices;
    Positions knobs[KNOB_COUNT];
} Space;

typedef struct {
    uint8_t at[KNOB_COUNT];
} Point;

// `recipe` is the draft's, and must outlast the space.
Space space_create(const Draft *draft, const Recipe *recipe);
void space_free(Space *space);

// A sensible point with the stages at that position, if any divides.
bool space_start(const Space *space, int stages, Point *point);

// Those that divide, one turn of a knob away. Other knobs give way if they must. Returns how many.
int space_neighbours(const Space *space, Point point, Point neighbours[MAX_NEIGHBOURS]);

Draft space_draft(const Space *space, Point point);
