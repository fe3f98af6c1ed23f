// Reads a run's event files as TensorBoard does, sharing no code with their writer.
#pragma once

#include "support/process.h"

// When later steps are purged. TensorBoard's Python readers use the first rule, and its data server
// the second.
typedef enum { ON_SESSION_START, ON_EARLIER_STEP } PurgeRule;

// A scalar's values at steps 1, 2 and so on. A repeated step fails the test; a missing one is
// infinite.
Series shown_series(const char *out, const char *tag, PurgeRule purge_rule);
