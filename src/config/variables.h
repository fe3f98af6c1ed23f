// A section of environment variables.
#pragma once

#include "config/entries.h"

// Whether a variable of that name usually holds a token, key or password.
bool is_secret_name(const char *name);

// Whether it holds a token of the hub's, or an address with a password or a token.
bool is_secret_value(const char *value);

// Appends NAME=VALUE for each, in the order of the names. A null takes a variable out.
bool variables_read(StringList *variables, const Entries *entries, const char *section,
                    Error *error);

// Its value, or NULL.
const char *variables_find(const StringList *variables, const char *name);
