// Reads, writes and validates a verification card's folder. Apart from the author's fields (title,
// summary and claims.convergence), card.yaml and card.md are computed from the recipe and the
// evidence, so validation computes them again.
#pragma once

#include "tools/verify/compose.h"

// `path` is the folder or its card.yaml. Close the card whether or not these succeed.
// card_open_to_change() also locks out other writers and calls card_refresh().
bool card_open(Card *card, const char *path, Error *error);
bool card_open_to_change(Card *card, const char *path, Error *error);

// Creates a card in memory, with no evidence. The card takes ownership of `setup`.
bool card_create(Card *card, const char *folder, const Recipe *recipe, json_t *setup,
                 const char *title, Error *error);
bool card_write_new(Card *card, Error *error);
void card_close(Card *card);

// Recomputes card.yaml in memory. Fails if the author's fields claim more than the evidence shows.
bool card_refresh(Card *card, Error *error);

// Writes card.yaml and card.md.
bool card_save(Card *card, Error *error);

// Stores the results of one check, such as `resume`, and saves the card. If the results are
// inconsistent, it fails and keeps that check's previous results.
bool card_put(Card *card, json_t *evidence, Error *error);

// Lists each claim of card.yaml or card.md that the evidence does not support. A valid card has
// none.
StringList card_problems(const Card *card);
