// A plan for programs. docs/planning.md lists the fields.
#pragma once

#include <jansson.h>

#include "tools/plan/suggestions.h"

// `remedies` is optional.
json_t *plan_json(const Plan *plan, const Suggestions *suggestions);
