// The settings that the user wrote, from any source, as a flat list of dotted keys with text
// values.
#pragma once

#include <strings.h>

#include <jansson.h>

#include "base/util.h"

enum { MAX_EXTENDS = 16 };

// Limits for one file. The key length includes the section names, so it also limits nesting.
enum { MAX_KEYS = 4096, MAX_KEY_LENGTH = 256 };

// Where an entry came from. A later (higher) source overrides an earlier one. A base recipe, named
// by `extends:`, has a source one less than that of the recipe that extends it.
typedef enum {
    SOURCE_DEFAULT, // the defaults, including those of the model_type
    SOURCE_MODEL_CONFIG,
    SOURCE_RECIPE = SOURCE_MODEL_CONFIG + 1 + MAX_EXTENDS,
    SOURCE_COMMAND_LINE
} Source;

typedef struct {
    char *key;
    StringList values; // one for a scalar, and none for a null
    bool is_list;
    Source source;
    char *origin; // "FILE:LINE", for messages
} Entry;

typedef struct {
    Entry *items;
    size_t count;
} Entries;

// These append entries, with `prefix` ("" or "model.") before every key. `name` is for messages.
bool entries_add_yaml(Entries *entries, const char *text, const char *name, const char *prefix,
                      Source source, Error *error);
bool entries_add_json(Entries *entries, json_t *object, const char *name, const char *prefix,
                      Source source, Error *error);

// `argument` is key=value. The value is plain text unless it is a YAML [list] or {mapping}.
bool entries_add_argument(Entries *entries, const char *argument, Error *error);

void entries_add_value(Entries *entries, const char *key, const char *value, Source source,
                       const char *origin);

// `entry` must not point into `entries`, which may be reallocated.
void entries_add_copy(Entries *entries, const Entry *entry, Source source);

// Takes ownership of `key` and `origin`.
Entry *entries_append(Entries *entries, char *key, Source source, char *origin);

// Compares two keys, ignoring letter case. The planner's search for a parallel layout compares
// millions of keys, so the first letters are compared before the call. Setting the bit of ' ' makes
// an ASCII letter lowercase.
static inline bool is_same_key(const char *a, const char *b) {
    return (*a | ' ') == (*b | ' ') && strcasecmp(a, b) == 0;
}

// Returns NAME if `key` is `section`.NAME, and otherwise NULL.
const char *name_in_section(const char *key, const char *section);

// Returns the key's entry from the source with the highest precedence, or NULL.
// entries_find_up_to() ignores the sources with a higher precedence than `latest`.
const Entry *entries_find(const Entries *entries, const char *key);
const Entry *entries_find_up_to(const Entries *entries, const char *key, Source latest);

// The entry's value if it is a scalar, and otherwise NULL.
const char *entry_scalar(const Entry *entry);

// Moves the entries of `more` into `entries`, except `left_out`, which may be NULL. Frees `more`.
void entries_merge(Entries *entries, Entries *more, const Entry *left_out);

void entries_free(Entries *entries);
