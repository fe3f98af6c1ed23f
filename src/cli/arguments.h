// A command's options and settings.
#pragma once

#include "run/recipe/draft.h"

// A file is required, and only a text may be empty.
typedef enum { OPTION_FILE, OPTION_VALUE, OPTION_TEXT, OPTION_FLAG } OptionKind;

// `--name VALUE` or `--name=VALUE`, or a flag. Its value is NULL unless given.
typedef struct {
    const char *name;
    OptionKind kind;
    const char *key; // if it stands for a setting
    const char *value;
} Option;

// It leaves `*value` alone if the option is not given.
bool option_integer(const Option *option, int64_t least, int64_t most, int64_t *value,
                    Error *error);

// Reads [RECIPE] [key=value ...] and the options, in any order. Free the draft in any case.
bool arguments_parse(Draft *draft, Option *options, size_t option_count, int count,
                     char **arguments, Error *error);

// The same, and loads the recipe. Free that in any case.
bool arguments_read(Recipe *recipe, Option *options, size_t option_count, int count,
                    char **arguments, const Notes *notes, Error *error);
