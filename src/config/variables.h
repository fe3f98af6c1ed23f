// A section of environment variables.
//
// A recipe is copied into files that people share, and any variable may hold a credential. So a
// Recipe keeps the value only of a known tuning variable. Every other variable is private: a Recipe
// has its name alone, and its value reaches the ranks through their environment.
#pragma once

#include "config/entries.h"

// A batch job gets a private variable under this prefix, so that only its ranks act on it.
#define CARRIED_PREFIX "MOXIE_ENV_"

// Whether `variable`, which is NAME=VALUE, may be written into a file.
bool variable_is_shareable(const char *variable);

// Whether a key=value argument sets no private variable.
bool argument_is_shareable(const char *argument);

// Whether the text has a token of the hub's, or a URL with a user's name or a query.
bool text_has_credential(const char *text);

// Appends NAME=VALUE for each variable, in the order of the names. A null takes a variable out.
bool variables_read_all(StringList *variables, const Entries *entries, const char *section,
                        Error *error);

// The same, but a private variable is only its NAME.
bool variables_read(StringList *variables, const Entries *entries, const char *section,
                    Error *error);

// Of an item from variables_read().
bool variable_is_private(const char *item);

// The name of the first private variable, or NULL.
const char *variables_first_private(const StringList *variables);

void variables_note_private(const StringList *variables, const Notes *notes);

// Its value, or NULL.
const char *variables_find(const StringList *variables, const char *name);
