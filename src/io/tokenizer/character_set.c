#include "io/tokenizer/character_set.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

void character_set_free(CharacterSet *set) {
    free(set->edges);
    *set = (CharacterSet){0};
}

// Sets whether the code points from `first` on are members. Calls must be in ascending order.
static void set_membership_from(CharacterSet *set, uint32_t first, bool are_members) {
    if (are_members == (set->count % 2 == 1) || first == CODE_POINT_END)
        return;
    set->edges = grow(set->edges, set->count, sizeof *set->edges);
    set->edges[set->count++] = first;
}

CharacterSet character_range(uint32_t first, uint32_t last) {
    CharacterSet set = {0};
    set_membership_from(&set, first, true);
    set_membership_from(&set, last + 1, false);
    return set;
}

CharacterSet characters_labeled(const char *table, const char *label) {
    CharacterSet set = {0};
    uint32_t first = 0;
    for (const char *run = table; *run; run = strchr(run, ' ') + 1) {
        set_membership_from(&set, first, strncmp(run, label, strlen(label)) == 0);
        first += (uint32_t)strtoul(strpbrk(run, "123456789"), NULL, 10);
    }
    return set;
}

static size_t edges_up_to(const CharacterSet *set, uint32_t character) {
    size_t low = 0, high = set->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (set->edges[middle] <= character)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool character_set_has(const CharacterSet *set, uint32_t character) {
    return edges_up_to(set, character) % 2;
}

uint32_t character_set_next_edge(const CharacterSet *set, uint32_t character) {
    const size_t passed = edges_up_to(set, character);
    return passed < set->count ? set->edges[passed] : CODE_POINT_END;
}

// Returns the code points that are in `min_count` to `max_count` of the two sets.
static CharacterSet combine(CharacterSet a, CharacterSet b, int min_count, int max_count) {
    CharacterSet set = {0};
    for (uint32_t at = 0; at < CODE_POINT_END;) {
        const int holders = character_set_has(&a, at) + character_set_has(&b, at);
        set_membership_from(&set, at, holders >= min_count && holders <= max_count);
        at = (uint32_t)min_i64(character_set_next_edge(&a, at), character_set_next_edge(&b, at));
    }
    character_set_free(&a);
    character_set_free(&b);
    return set;
}

CharacterSet character_union(CharacterSet a, CharacterSet b) {
    return combine(a, b, 1, 2);
}

CharacterSet character_intersection(CharacterSet a, CharacterSet b) {
    return combine(a, b, 2, 2);
}

CharacterSet character_complement(CharacterSet set) {
    return combine(set, (CharacterSet){0}, 0, 0);
}
