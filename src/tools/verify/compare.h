// Compares a card with an earlier one, to find regressions.
#pragma once

#include "tools/verify/card.h"

typedef enum { TOLERANCE_SPEED, TOLERANCE_MEMORY, TOLERANCE_LOSS, TOLERANCE_KINDS } ToleranceKind;

typedef struct {
    double fractions[TOLERANCE_KINDS]; // how much worse each kind of figure may be
    bool force;                        // compare even if the recipe or the hardware differs
} Tolerance;

// `text` is NULL for the defaults, or "10%", or a list such as "speed=10%,loss=0".
bool tolerance_parse(Tolerance *tolerance, const char *text, Error *error);

typedef struct {
    StringList lines;            // the report to print
    int regressions, uncompared; // counts of figures that got worse, and that were not comparable
} Comparison;

// Compares an item's entries in card.yaml from before and after a rerun. Returns a message if any
// loss differs by more than 1%, or else NULL. The caller frees the text.
char *entry_loss_mismatch(const json_t *earlier, const json_t *entry);

// Both cards must be valid. The caller frees the lines.
Comparison cards_compare(const Card *earlier, const Card *later, const Tolerance *tolerance);
