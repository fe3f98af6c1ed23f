// Reads the metrics of a run, which may still be going on.
#pragma once

#include <jansson.h>

#include "base/error.h"

// The line is the reader's. False ends the reading, with that error.
typedef bool (*StepVisitor)(void *context, json_t *line, Error *error);

// Visits each step once, in order, holding one line at a time. A last line that is cut short is
// passed over.
bool history_read(const char *run_folder, StepVisitor visit, void *context, Error *error);
