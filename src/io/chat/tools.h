// Arrow, and so the `datasets` library, gives each object of a column the keys of all the others,
// with null for their values. These functions remove that padding from tools and their calls. What
// is written as a string of JSON has none, and is left alone.
#pragma once

#include <jansson.h>

// Returns the line's list of tools, which it owns, or NULL.
const json_t *tools_drop_padding(json_t *line);

// A null argument stays if its tool's schema allows it, or if the tool is not listed.
void calls_drop_padding(json_t *calls, const json_t *tools);
