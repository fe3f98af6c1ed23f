#include "cli/commands.h"

const Command TOKENIZE_COMMAND = {.name = "tokenize", .usage = "", .summary = "", .details = ""};
