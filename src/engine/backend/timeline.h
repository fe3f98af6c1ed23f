// When each op ran, and the named spans around them.
#pragma once

#include <stddef.h>

#include "engine/backend/cost.h"

typedef struct {
    const char *span; // a literal; NULL for an op
    int64_t number;   // of the span, such as its layer; or -1
    Op op;
    OpCost cost;
    double start, seconds;
} Event;

// In the order in which they ended. All zeros is an empty one.
typedef struct {
    Event *events;
    size_t count, capacity;
} Timeline;

// Both do nothing without a timeline. An event ends when it is added.
double timeline_now(const Timeline *timeline);
void timeline_add(Timeline *timeline, Event event);

void timeline_free(Timeline *timeline);
