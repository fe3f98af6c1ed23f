// Plans inside the test's own process, and from the command.
#pragma once

#include "support/process.h"
#include "tools/plan/plan.h"

typedef struct {
    Draft draft;
    Hardware hardware;
    Plan plan;
} Planned;

// `name` may be NULL. Without `plans` only the draft and the hardware are made.
Planned *planned_open(const char *name, const char *settings, bool plans);
void planned_close(Planned *planned);

// What `moxie plan --json ARGUMENTS` prints, past any notes. The caller releases it.
json_t *plan_from_command(const char *arguments);

// Fails the test unless there is a number at that path, such as "stages/0/rank".
double number_at(const json_t *root, const char *path);
