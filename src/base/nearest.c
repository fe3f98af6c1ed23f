#include "base/nearest.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

// Levenshtein distance, blind to letter case.
static size_t edit_distance(const char *a, const char *b) {
    const size_t length = strlen(b);
    size_t *row = allocate(length + 1, sizeof *row);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            const size_t replace =
                diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            const size_t insert = (row[j] < row[j - 1] ? row[j] : row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = replace < insert ? replace : insert;
        }
    }
    const size_t distance = row[length];
    free(row);
    return distance;
}

static const char *last_part(const char *key) {
    const char *dot = strrchr(key, '.');
    return dot && !isdigit((unsigned char)dot[1]) ? dot + 1 : key;
}

void nearest_offer(Nearest *nearest, const char *candidate) {
    size_t distance = edit_distance(nearest->typed, candidate);
    bool close = distance <= 1 + strlen(last_part(nearest->typed)) / 2;

    // The right name in the wrong section, or in none: "lr" for "optimizer.lr".
    const char *leaf = last_part(nearest->typed);
    const size_t leaf_distance = edit_distance(leaf, last_part(candidate));
    if (leaf_distance <= strlen(leaf) / 3 && leaf_distance + 1 <= distance) {
        distance = leaf_distance + 1;
        close = true;
    }
    if (close && (!nearest->best || distance < nearest->distance)) {
        nearest->best = candidate;
        nearest->distance = distance;
    }
}
