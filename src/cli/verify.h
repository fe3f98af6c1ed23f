// Shared by the two source files of `moxie verify`. verify_run.c has the commands that run a card's
// items (see docs/reference/cards.md), and verify.c has those that only read or rewrite a card.
#pragma once

#include "cli/command.h"
#include "tools/verify/card.h"

extern const Command VERIFY_CHECK_COMMAND, VERIFY_COMPARE_COMMAND, VERIFY_RECORD_COMMAND,
    VERIFY_REFRESH_COMMAND;

// Prints a line with the status of an item or a tuning run. Returns whether it has failed.
bool verify_print_item(Console *console, const Card *card, const char *name);
