// The parts of `moxie verify`. Each gets the arguments after its word, and returns the exit status.
#pragma once

#include "cli/commands.h"
#include "tools/verify/card.h"

int verify_make(Console *console, int count, char **arguments);
int verify_rerun(Console *console, int count, char **arguments);
int verify_tune(Console *console, int count, char **arguments);
int verify_prepare(Console *console, int count, char **arguments);

// Takes out the arguments that are neither options nor settings, and reads the rest as other
// commands do. There must be from `least` to `most` of them. Free both lists in any case.
typedef struct {
    StringList words;
    Draft settings;
} VerifyArguments;

typedef struct {
    const char *usage;
    size_t least, most;
    bool takes_settings;
    Option *options;
    size_t option_count;
} VerifySyntax;

bool verify_arguments_read(VerifyArguments *a, VerifySyntax syntax, int count, char **arguments,
                           Error *error);
void verify_arguments_free(VerifyArguments *a);

// A line with the status of an item or a tuning run. Returns whether it has failed.
bool verify_print_item(Console *console, const Card *card, const char *name);
