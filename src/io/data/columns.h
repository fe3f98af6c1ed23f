// Applies data.columns, the setting that says which column holds each part of an example. The parts
// are `prompt`, `completion`, `system` and so on. This file also suggests a value for the setting
// when a row's columns are not recognized.
#pragma once

#include <jansson.h>

#include "config/recipe.h"

// The column names that datasets commonly give to the parts of an example. Each list ends with
// NULL, and starts with Moxie's own name.
extern const char *const MESSAGES_COLUMNS[],
    *const PROMPT_COLUMNS[], *const COMPLETION_COLUMNS[], *const INPUT_COLUMNS[],
                                                              *const SYSTEM_COLUMNS[];

// Splits the PART:COLUMN pairs of data.columns into two lists of equal length. Free both lists even
// after a failure.
bool columns_parse(const DataSettings *data, StringList *parts, StringList *columns, Error *error);

// Renames the row's columns to the parts that they hold, and adds those parts to `named`. Several
// columns for one part are joined. A column that the row lacks is passed over.
bool columns_apply(const DataSettings *data, json_t *row, StringList *named, Error *error);

// Gives a common column its usual name if it differs only in letter case, as in "Prompt".
void columns_lower_case(json_t *row);

// Replaces a whole number in the column with its digits, so that it reads as it would in CSV.
void column_number_to_text(json_t *row, const char *column);

// Joins two strings, of which either may be empty. Returns a new reference.
json_t *join_texts(const json_t *first, const char *separator, const json_t *second);

// Fails if a column for messages, a prompt or a completion is null. Callers use this on a row that
// was not recognized, to report the likely cause.
bool columns_check_not_null(const json_t *row, Error *error);

// Sets an error that lists the row's columns and suggests a setting to read them, and returns
// false. `field` is the key under which a document's text was expected.
bool fail_unknown_columns(const json_t *row, const char *field, Error *error);
