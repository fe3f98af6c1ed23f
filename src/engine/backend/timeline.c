#include "engine/backend/timeline.h"

#include <stdlib.h>

#include "base/host.h"
#include "base/util.h"

double timeline_now(const Timeline *timeline) {
    return timeline ? monotonic_seconds() : 0;
}

void timeline_add(Timeline *timeline, Event event) {
    if (!timeline)
        return;
    event.seconds = monotonic_seconds() - event.start;
    if (timeline->count == timeline->capacity) {
        timeline->capacity = 2 * timeline->capacity + 1024;
        timeline->events = reallocate(timeline->events, timeline->capacity, sizeof event);
    }
    timeline->events[timeline->count++] = event;
}

void timeline_free(Timeline *timeline) {
    free(timeline->events);
    *timeline = (Timeline){0};
}
