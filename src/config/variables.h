// A section of environment variables.
#pragma once

#include "config/entries.h"

// The NAME of the key SECTION.NAME, or NULL.
const char *name_in_section(const char *key, const char *section);

// Whether a variable of that name usually holds a token, key or password.
bool is_secret_name(const char *name);

// Whether it holds a token of the hub's, or an address with a password or a token.
bool is_secret_value(const char *value);

// Appends NAME=VALUE for each, in the order of the names. A null takes a variable out.
bool variables_read(StringList *variables, const Entries *entries, const char *section,
                    Error *error);

// Its value, or NULL.
const char *variables_find(const StringList *variables, const char *name);

// A recipe's `env` alone, for which neither its model nor the network is needed.
bool recipe_read_env(StringList *variables, const char *name, const StringList *overrides,
                     Error *error);
