// Each expert's load over an even one, with a row for each layer.
#pragma once

#include "base/text.h"
#include "tools/report/page.h"

typedef struct {
    const char *title, *unit;
    int64_t layers, experts;
    const double *ratios;         // [layers, experts]
    const ShortText *layer_names; // [layers]
} HeatMap;

void heat_map_draw(Html *page, const HeatMap *map);
