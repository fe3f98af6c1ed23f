// What an item left behind, from which its part of the card is computed. It is an object with:
//   item, date, commit, commands, hardware
//   card_recipe_sha256   of the recipe that it was for
//   not_run or error     the reason, if it did not begin or did not end
//   observed             what was measured outside the metrics
//   recipe, metrics      of its runs, if any: the text, and each run's lines by its name
#pragma once

#include "base/json.h"
#include "base/sha.h"
#include "tools/verify/values.h"

// In bytes. The second is of a run's metrics, of which a line has about 300.
enum { MAX_CARD_FILE_BYTES = 4 << 20, MAX_METRICS_BYTES = 512 << 20 };

// A file of the card's, with LF for CRLF; or NULL. The caller frees it.
char *card_file_read(const char *folder, const char *name, Error *error);
bool card_file_write(const char *folder, const char *name, const char *text, Error *error);

// The same for a JSON object.
json_t *card_json_read(const char *folder, const char *name, Error *error);
bool card_json_write(const char *folder, const char *name, const json_t *object, Error *error);

enum { CARD_VERSION = 2 };

Digest text_digest(const char *text);

// Dated now, with this program's commit.
json_t *evidence_create(const char *item, const char *card_recipe);

// A new reference, or NULL. `folder` has a folder for each item.
json_t *evidence_read(const char *folder, const char *item, Error *error);

// The item's earlier evidence stays whole until this is.
bool evidence_write(const char *folder, const json_t *evidence, Error *error);
