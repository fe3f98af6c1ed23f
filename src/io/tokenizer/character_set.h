// Sets of Unicode code points, stored as inversion lists.
#pragma once

#include "base/util.h"

// A zeroed struct is the empty set.
typedef struct {
    uint32_t *edges; // ascending; ranges of members start at even indices and end at odd ones
    size_t count;
} CharacterSet;

void character_set_free(CharacterSet *set);

CharacterSet character_range(uint32_t first, uint32_t last);

// Returns the code points whose label in `table` (see unicode_tables.h) starts with `label`.
CharacterSet characters_labeled(const char *table, const char *label);

// These free their arguments.
CharacterSet character_union(CharacterSet a, CharacterSet b);
CharacterSet character_intersection(CharacterSet a, CharacterSet b);
CharacterSet character_complement(CharacterSet set);

bool character_set_has(const CharacterSet *set, uint32_t character);

// Returns the next code point after `character` where membership changes, or CODE_POINT_END.
uint32_t character_set_next_edge(const CharacterSet *set, uint32_t character);
