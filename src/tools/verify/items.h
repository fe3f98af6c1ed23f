// The items that a card verifies, such as pretrain, and the criteria that their evidence must meet.
//
// The criteria, figures and limits are part of the card format, and changing them needs a new
// version. A card's prose may be reworded, as long as it keeps the facts that validate.c compares.
#pragma once

#include "tools/verify/card_data.h"

typedef struct {
    const Card *card;
    const json_t *evidence, *observed, *metrics;
    const Recipe *recipe;          // the recipe of the item's runs, or the card's if it has no runs
    json_t *criteria;              // maps the description of each criterion to whether it is met
    json_t *figures, *differences; // the measurements, and caveats on how the check was run
    const char *unverified_reason; // set if the item is unverified even when it meets the criteria
} ItemEvaluation;

typedef struct {
    const char *name, *title;
    void (*evaluate)(ItemEvaluation *evaluation);
    bool is_timed;
    const char *precision; // set only for the performance items
} Item;

enum { ITEM_COUNT = 10 };

extern const Item ITEMS[ITEM_COUNT];

// Returns the item with this name, or NULL. All tuning runs' names map to one generic item.
const Item *item_for(const char *name);

// Returns the member of ITEMS that a user named, or NULL.
const Item *item_find(const char *name, Error *error);

// Returns `name` with the prefix TUNING, or NULL if the name is invalid. The caller frees it.
char *tuning_name(const char *name, Error *error);

// Whether the step times of a timed item's runs differ too much for their mean to be trusted.
bool is_noisy(const json_t *figures);

// Returns a new array of the ways in which an item's runs differ from the card's recipe. Runs with
// any such difference count only as tuning runs. The item is pretrain or a performance item.
json_t *tuned_settings(const Card *card, const json_t *evidence);
