// Computes card.yaml and card.md from a card's recipe, its evidence and the author's fields.
#pragma once

#include "tools/verify/items.h"

// These return a new reference to the whole of card.yaml or to one item's entry in it, or NULL if
// the evidence is inconsistent.
json_t *card_compose(const Card *card, Error *error);
json_t *item_compose(const Card *card, const char *name, const json_t *evidence, Error *error);

static inline bool has_status(const json_t *entry, const char *status) {
    return starts_with(text_in(entry, "status"), status);
}

// Checks the author's fields of a composed card: title, summary and claims.convergence.
bool claims_check(const json_t *card, Error *error);

bool mentions_convergence(const char *text);

// Renders a composed card as Markdown. The caller frees the text.
char *card_to_markdown(const json_t *card);

// Returns a line with an item's main figures, or with the reason why it is not verified. The caller
// frees it.
char *item_summary(const json_t *entry);
