// The commands. Each gets the arguments after its name, and returns the exit status.
#pragma once

#include "cli/arguments.h"
#include "cli/console.h"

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
