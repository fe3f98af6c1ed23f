// The commands. Each gets the arguments after its name, and returns the exit status.
#pragma once

#include "cli/console.h"
#include "config/recipe.h"

typedef struct {
    const char *name;
    int (*run)(Console *console, int count, char **arguments);
    const char *usage, *summary, *details;
} Command;

extern const Command TRAIN_COMMAND, PROBE_COMMAND, MACHINE_COMMAND, HELP_COMMAND;
extern const Command *const COMMANDS[]; // ends with NULL

const Command *command_find(const char *name, Error *error);
void print_help(const Command *command); // NULL for the overview

// `--name VALUE` or `--name=VALUE`, which is required; or a flag, whose value is NULL unless given.
typedef struct {
    const char *name, *value;
    bool is_flag;
} Option;

// Reads [RECIPE] [key=value ...] and the options, in any order. Free the recipe in any case.
bool arguments_read(Recipe *recipe, Option *options, size_t option_count, int count,
                    char **arguments, const Notes *notes, Error *error);
