// Reads and writes a card's files, mainly the evidence from which each item's result is computed.
// In memory, evidence is a JSON object with these keys:
//   item, date, commit, commands, hardware
//   card_recipe_sha256   the digest of the card's recipe
//   not_run or error     why the check did not start, or did not finish
//   observed             measurements that are not in the runs' metrics
//   recipe, metrics      if there were runs: their recipe's text, and each run's metrics by name
#pragma once

#include "base/sha.h"
#include "tools/verify/values.h"

enum { CARD_VERSION = 2 };

// Returns a file's text with CRLF turned into LF, or NULL. The caller frees it.
char *card_file_read(const char *folder, const char *name, Error *error);

json_t *card_json_read(const char *folder, const char *name, Error *error);
bool card_json_write(const char *folder, const char *name, const json_t *object, Error *error);

Digest text_digest(const char *text);

// Returns empty evidence with the current date and this program's commit.
json_t *evidence_create(const char *item, const char *card_recipe);

// Returns a new reference, or NULL. `folder` has a subfolder for each item.
json_t *evidence_read(const char *folder, const char *item, Error *error);

// The item's earlier evidence is replaced only once the new evidence is completely written.
bool evidence_write(const char *folder, const json_t *evidence, Error *error);
