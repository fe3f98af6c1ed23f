// A card's files, whatever an editor has done to them.
#pragma once

#include "base/json.h"

// In bytes. The second is of a run's metrics, of which a line has about 300.
enum { MAX_CARD_FILE_BYTES = 4 << 20, MAX_METRICS_BYTES = 512 << 20 };

// A file of the card's, with LF for CRLF; or NULL. The caller frees it.
char *card_file_read(const char *folder, const char *name, Error *error);
bool card_file_write(const char *folder, const char *name, const char *text, Error *error);

// The same for a JSON object.
json_t *card_json_read(const char *folder, const char *name, Error *error);
bool card_json_write(const char *folder, const char *name, const json_t *object, Error *error);
