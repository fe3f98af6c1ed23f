// Keeps the cache private and within data.cache_gib. It touches only files that Moxie wrote.
#pragma once

#include "io/data/context.h"
#include "io/data/mapping.h"

// Notes on a file of the cache that it was used just now.
void cache_mark_used(const char *path);

// Marks the entry at `prefix` as used, and keeps every process from removing it until the mapping
// is closed. The mapping is none if there is no such entry.
Mapping cache_hold(const char *prefix);

// Closes to other users what an earlier release left open. Then it removes entries that no one
// holds, the least recently used first, until the cache is small enough.
void cache_tidy(const DataContext *data_context);
