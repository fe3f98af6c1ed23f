// The `env` section of a recipe, which holds environment variables for the ranks.
//
// A recipe is copied into files that people share, and any variable may hold a credential. So a
// Recipe keeps the value only of a known tuning variable. Every other variable is private: a Recipe
// holds only its name, and its value reaches the ranks through their environment.
#pragma once

#include "config/entries.h"

// A private variable is passed to a batch job with this prefix on its name. Moxie removes the
// prefix, so the variable affects the ranks and no other program in the job.
#define PRIVATE_VARIABLE_PREFIX "MOXIE_ENV_"

// Whether `variable`, which is NAME=VALUE, is known to hold no secret and may be written to a file.
bool variable_is_shareable(const char *variable);

// Returns false if the key=value argument sets a private variable.
bool argument_is_shareable(const char *argument);

// Whether the text holds a Hugging Face token, or a URL with a user name or a query.
bool text_has_credential(const char *text);

// Appends NAME=VALUE for each variable, sorted by name. A null value removes the variable.
bool variables_read_all(StringList *variables, const Entries *entries, Error *error);

// Like variables_read_all(), but appends only NAME for a private variable.
bool variables_read(StringList *variables, const Entries *entries, Error *error);

// Whether an item from variables_read() is a NAME without a value.
bool variable_is_private(const char *item);

// The name of the first private variable, or NULL.
const char *variables_first_private(const StringList *variables);

void variables_note_private(const StringList *variables, const Notes *notes);

// The variable's value, or NULL.
const char *variables_find(const StringList *variables, const char *name);
