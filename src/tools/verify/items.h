// The items of a card. Each has a trial, which runs commands and leaves evidence, and a judge,
// which makes a verdict of that evidence alone.
#pragma once

#include "tools/verify/card.h"

enum {
    MIN_STEPS = 4,
    MAX_STEPS = 1000000,
    MIN_REPEATS = 2,
    MAX_REPEATS = 20,
    MAX_CONTEXT = 1 << 24
};

typedef struct WorkFolder WorkFolder;

typedef struct {
    const Card *card;
    const json_t *evidence, *observed, *metrics;
    const Recipe *recipe; // the runs', or else the card's
    json_t *criteria;     // whether each holds, by its wording
    json_t *figures, *differences;
    const char *unverified_reason; // why it would be unverified although the criteria hold
} Evaluation;

typedef struct {
    const char *name, *title;
    bool (*check)(WorkFolder *work, Error *error);
    void (*evaluate)(Evaluation *evaluation);
    bool is_timed;
} Item;

enum { ITEM_COUNT = 10 };

extern const Item ITEMS[ITEM_COUNT], TUNING_ITEM;

// Of a name in the evidence, or NULL.
const Item *item_for(const char *name);

// One of ITEMS as a user typed it, or NULL.
const Item *item_find(const char *name, Error *error);

// TUNING and then the name, or NULL. The caller frees it.
char *tuning_name(const char *name, Error *error);

// The steps of each kind of run, from the setup's.
static inline int64_t steps_before_resume(const Card *card) {
    return card_setup(card, "steps") / 2;
}

static inline int64_t fine_tuning_steps(const Card *card) {
    return card_setup(card, "steps") / 2;
}

static inline int64_t long_context_steps(const Card *card) {
    return max_i64(2, card_setup(card, "steps") / 4);
}
