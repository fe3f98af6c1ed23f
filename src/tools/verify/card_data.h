// A verification card in memory. A card records the results of a fixed set of checks, which are
// called items, and the evidence for each. card.h reads and writes a card, and items.h evaluates
// its evidence.
#pragma once

#include "config/recipe.h"
#include "tools/verify/evidence.h"

#define CARD_FORMAT "moxie-card"
#define TUNING "tuning-" // prefixes the name of a tuning run: a timed run with other settings

// The limits of the values in a card's setup.
enum { MIN_STEPS = 4, MAX_STEPS = 1000000, MAX_CONTEXT = 1 << 24 };
enum { MIN_REPEATS = 2, MAX_REPEATS = 20 };

// A zeroed Card is closed.
typedef struct {
    char *folder, *evidence_folder;
    char *recipe_text; // the text of recipe.yaml, which every command of the card starts from
    Recipe recipe;
    json_t *setup;    // steps, repeats, long_context and inputs
    json_t *evidence; // each item's and tuning run's evidence by name, in sorted order
    json_t *stated;   // the contents of card.yaml
    int version;      // selects the evaluation rules; card_open_to_change() upgrades it
    int lock;
    bool is_unsupported; // opening failed: the folder is not a card, or needs a newer Moxie
} Card;

static inline int64_t card_setup(const Card *card, const char *key) {
    return json_get_integer(card->setup, key);
}

// Returns the name and fingerprint of the user's input with that role, or NULL if none was given.
static inline json_t *card_input(const Card *card, const char *role) {
    return json_object_get(json_object_get(card->setup, "inputs"), role);
}

// This is both the length of a fine-tuning run and the step at which the resume check stops.
static inline int64_t half_of_steps(const Card *card) {
    return card_setup(card, "steps") / 2;
}

static inline int64_t long_context_steps(const Card *card) {
    return max_i64(2, card_setup(card, "steps") / 4);
}
