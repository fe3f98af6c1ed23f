// The files that commands write for --out. Each may replace only an earlier output of the same
// kind.
#pragma once

#include "tools/plan/plan.h"

typedef enum { OUTPUT_RECIPE, OUTPUT_PROFILE, OUTPUT_JOB, OUTPUT_REPORT, OUTPUT_PROBE } OutputKind;

// Call this before the work starts. It refuses a path that cannot be written, and an existing file
// that is not an earlier output of this kind. A recipe, profile or job that the user has edited is
// never replaced. `path` may be NULL.
bool output_check(const char *path, OutputKind kind, Error *error);

// Writes a text output, after checking the path again because the work may have taken a long time.
// This and the next two functions write to standard output if `path` is NULL.
bool output_write(const char *path, OutputKind kind, const char *text, Error *error);

// Writes the shortest recipe that reproduces the plan. Its first line is a comment with `command`
// and `remark`, which may be empty.
bool output_recipe(const char *path, const char *command, const char *remark, const Plan *plan,
                   Error *error);
bool output_profile(const char *path, const Hardware *hardware, Error *error);

// Prints the object to standard output, and releases the caller's reference.
void print_json(json_t *object);

// Fails if any write to standard output has failed.
bool output_flush(Error *error);
