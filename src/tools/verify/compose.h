// Computes card.yaml from the recipe, the evidence and the author's words.
#pragma once

#include <jansson.h>

#include "tools/verify/card.h"
#include "tools/verify/values.h"

#define CARD_FORMAT "moxie-card"

// These return a new reference, or NULL if the evidence is unsound.
json_t *card_compose(const Card *card, Error *error);
json_t *item_compose(const Card *card, const char *name, const json_t *evidence, Error *error);

// A recipe of the card's, which must stand alone. Free it whether or not this succeeds.
bool stored_recipe_parse(Recipe *recipe, const char *text, const char *place, Error *error);

static inline bool has_status(const json_t *entry, const char *status) {
    return starts_with(text_in(entry, "status"), status);
}

// Of a composed card: its title, its summary and claims.convergence.
bool claims_check(const json_t *card, Error *error);

// Of a composed card. The caller frees it.
char *card_view(const json_t *card);

// An item's main figures or its reason, as a line of plain text. The caller frees it.
char *item_outline(const json_t *entry);
