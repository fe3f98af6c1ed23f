// A card against an earlier one.
#pragma once

#include "tools/verify/card.h"

typedef enum { ASPECT_SPEED, ASPECT_MEMORY, ASPECT_LOSS, ASPECT_COUNT } Aspect;

typedef struct {
    double shares[ASPECT_COUNT]; // by which each may be worse
    bool forces;                 // compares figures even of another recipe or hardware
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
