// A card's folder. But for its author's words, card.yaml is computed from the rest, and card.md
// from that. So a card is checked by computing it again.
#pragma once

#include "config/recipe.h"
#include "tools/verify/evidence.h"

// All zeros is a closed one.
typedef struct {
    char *folder, *evidence_folder;
    char *recipe_text; // of recipe.yaml, which every command begins from
    Recipe recipe;
    json_t *setup;    // steps, repeats, long_context and inputs
    json_t *evidence; // by item; a tuning run's name begins with TUNING
    json_t *stated;   // card.yaml as it stands
    int version;      // whose rules judge it: its own, until it is opened to change
    int lock;
    bool is_foreign; // it failed to open as no card, or a later release's, rather than as a bad one
} Card;

#define TUNING "tuning-"

// `path` is the folder, or its card.yaml. Close the card whether or not these succeed.
bool card_open(Card *card, const char *path, Error *error);
bool card_open_to_change(Card *card, const char *path, Error *error); // keeps other writers out

// One with no evidence, in memory. It takes `setup`.
bool card_create(Card *card, const char *folder, const Recipe *recipe, json_t *setup,
                 const char *title, Error *error);
bool card_write_new(Card *card, Error *error);
void card_close(Card *card);

int64_t card_setup(const Card *card, const char *key);

// Computes `stated` again, and fails if the author's words claim too much. Opening to change does.
bool card_refresh(Card *card, Error *error);

// Writes card.yaml and card.md.
bool card_save(Card *card, Error *error);

// Stores the evidence and saves. What is unsound is refused, and the earlier evidence stays.
bool card_put(Card *card, json_t *evidence, Error *error);

// Each way in which it does not. A valid card has none.
StringList card_problems(const Card *card);
