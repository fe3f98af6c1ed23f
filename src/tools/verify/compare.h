// A card against an earlier one.
#pragma once

#include "tools/verify/card.h"

typedef enum { TOLERANCE_SPEED, TOLERANCE_MEMORY, TOLERANCE_LOSS, TOLERANCE_KINDS } ToleranceKind;

typedef struct {
    double fractions[TOLERANCE_KINDS]; // by which each may be worse
    bool forces;                       // compares figures even of another recipe or hardware
} Tolerance;

// `text` is NULL for the defaults, or "10%", or a list such as "speed=10%,loss=0".
bool tolerance_parse(Tolerance *tolerance, const char *text, Error *error);

typedef struct {
    StringList lines; // for people
    int regressions, uncompared;
} Comparison;

// How an item's entry contradicts an earlier one of the same card, or NULL. The caller frees it.
char *entry_contradiction(const json_t *earlier, const json_t *entry);

// Both must be valid. Free the lines.
Comparison cards_compare(const Card *earlier, const Card *later, const Tolerance *tolerance);
