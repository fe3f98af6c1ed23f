// A plan for programs. docs/planning.md lists the fields.
#pragma once

#include <jansson.h>

#include "plan/remedies.h"

// `remedies` is optional.
json_t *plan_json(const Plan *plan, const Remedies *remedies);
