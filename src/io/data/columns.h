// Applies data.columns, which says what a row's columns hold, and suggests it where it is needed.
#pragma once

#include <jansson.h>

#include "config/recipe.h"

// The column names that datasets commonly give to the parts of an example. Each list ends with
// NULL, and starts with Moxie's own name.
extern const char *const MESSAGES_COLUMNS[],
    *const PROMPT_COLUMNS[], *const COMPLETION_COLUMNS[], *const INPUT_COLUMNS[],
                                                              *const SYSTEM_COLUMNS[];

// Splits data.columns into parts and the columns that hold them. Free both even after a failure.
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

// Fails if a common column is null, which makes a row unrecognizable.
bool columns_check_not_null(const json_t *row, Error *error);

// Fails with a list of the row's columns, and the setting that would most likely read them.
bool fail_unknown_columns(const json_t *row, const char *field, Error *error);
