// Sets of code points.
#pragma once

#include "base/util.h"

// All zeros is the empty set.
typedef struct {
    uint32_t *edges; // ascending: where members begin, where they end, and so on
    size_t count;
} CharacterSet;

void character_set_free(CharacterSet *set);

CharacterSet character_range(uint32_t first, uint32_t last);

// Those whose label in one of unicode_tables.h starts with `label`.
CharacterSet characters_labeled(const char *table, const char *label);

// These take their arguments over.
CharacterSet character_union(CharacterSet a, CharacterSet b);
CharacterSet character_intersection(CharacterSet a, CharacterSet b);
CharacterSet character_complement(CharacterSet set);

bool character_set_has(const CharacterSet *set, uint32_t character);

// The first code point after `character` that differs from it in being a member, or the end of all.
uint32_t character_set_next_edge(const CharacterSet *set, uint32_t character);
