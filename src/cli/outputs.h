// The files that a command writes where the user says. Each may replace only an earlier one of its
// own kind.
#pragma once

#include "tools/plan/plan.h"

typedef enum { OUTPUT_RECIPE, OUTPUT_PROFILE, OUTPUT_JOB, OUTPUT_REPORT, OUTPUT_PROBE } OutputKind;

// Before the work: refuses a place that cannot be written, and a file that is not an earlier output
// of that kind. A recipe, profile or job that has been edited is the user's. `path` may be NULL.
bool output_check(const char *path, OutputKind kind, Error *error);

// For the kinds that are text. It checks again, since the work may have taken long. These write to
// standard output if `path` is NULL.
bool output_write(const char *path, OutputKind kind, const char *text, Error *error);

// The plan's recipe, as short as will do. `command` wrote it, and `remark` may be empty.
bool output_recipe(const char *path, const char *command, const char *remark, const Plan *plan,
                   Error *error);
bool output_profile(const char *path, const Hardware *hardware, Error *error);

// To standard output. It takes the reference.
void print_json(json_t *object);

// Whether all that was printed has reached standard output.
bool output_flush(Error *error);
