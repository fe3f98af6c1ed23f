// The commands. Each gets the arguments after its name, and returns the exit status.
#pragma once

#include "cli/console.h"
#include "config/draft.h"

typedef struct {
    const char *name;
    int (*run)(Console *console, int count, char **arguments);
    const char *usage, *summary, *details;
} Command;

extern const Command TRAIN_COMMAND, PROBE_COMMAND, PLAN_COMMAND, PROXY_COMMAND, RECIPES_COMMAND,
    HARDWARE_COMMAND, MACHINE_COMMAND, TOKENIZE_COMMAND, DATA_COMMAND, EXPORT_COMMAND, EVAL_COMMAND,
    GENERATE_COMMAND, METRICS_COMMAND, REPORT_COMMAND, LAUNCH_COMMAND, VERIFY_COMMAND, NODE_COMMAND,
    HELP_COMMAND;
extern const Command *const COMMANDS[]; // ends with NULL

const Command *command_find(const char *name, Error *error);
void print_help(const Command *command); // NULL for the overview

// A file is required, and only a text may be empty.
typedef enum { OPTION_FILE, OPTION_VALUE, OPTION_TEXT, OPTION_FLAG } OptionKind;

// `--name VALUE` or `--name=VALUE`, or a flag. Its value is NULL unless given.
typedef struct {
    const char *name;
    OptionKind kind;
    const char *key; // if it stands for a setting
    const char *value;
} Option;

// Reads [RECIPE] [key=value ...] and the options, in any order. Free the draft in any case.
bool arguments_parse(Draft *draft, Option *options, size_t option_count, int count,
                     char **arguments, Error *error);

// The same, and loads the recipe. Free that in any case.
bool arguments_read(Recipe *recipe, Option *options, size_t option_count, int count,
                    char **arguments, const Notes *notes, Error *error);
