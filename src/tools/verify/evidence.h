// What an item left behind, from which its part of the card is computed. It is an object with:
//   item, date, commit, commands, hardware
//   card_recipe_sha256   of the recipe that it was for
//   not_run or error     the reason, if it did not begin or did not end
//   observed             what was measured outside the metrics
//   recipe, metrics      of its runs, if any: the text, and each run's lines by its name
#pragma once

#include "base/sha.h"
#include "tools/verify/values.h"

enum { CARD_VERSION = 2 };

Digest text_digest(const char *text);

// Dated now, with this program's commit.
json_t *evidence_create(const char *item, const char *card_recipe);

// A new reference, or NULL. `folder` has a folder for each item.
json_t *evidence_read(const char *folder, const char *item, Error *error);

// The item's earlier evidence stays whole until this is.
bool evidence_write(const char *folder, const json_t *evidence, Error *error);
