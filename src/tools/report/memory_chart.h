// Devices' memory by its use, against their capacity.
#pragma once

#include "engine/backend/arena.h"
#include "tools/report/page.h"

// After the arena's kinds.
enum { USE_STAGING = MEMORY_KINDS, USE_OTHER, MEMORY_USES };

typedef struct {
    char *label;
    double bytes[MEMORY_USES];
    double capacity; // 0 if unknown
} MemoryRow;

// `other` says what USE_OTHER is. It frees the labels.
void memory_chart_draw(Html *page, MemoryRow *rows, size_t count, const char *other);
