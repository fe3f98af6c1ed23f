// A plan as JSON, for `moxie plan --json` and the C API. docs/reference/planning.md lists the
// fields.
#pragma once

#include <jansson.h>

#include "tools/plan/suggestions.h"

// `suggestions` is optional.
json_t *plan_json(const Plan *plan, const Suggestions *suggestions);
