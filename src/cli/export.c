#include "cli/commands.h"

const Command EXPORT_COMMAND = {.name = "export", .usage = "", .summary = "", .details = ""};
