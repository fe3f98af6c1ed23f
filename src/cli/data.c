#include "cli/commands.h"

const Command DATA_COMMAND = {.name = "data", .usage = "", .summary = "", .details = ""};
