// Reads a run's event files as TensorBoard does, sharing no code with their writer.
#pragma once

#include "support/process.h"

// When later steps are forgotten: by TensorBoard's Python readers, and by its data server.
typedef enum { ON_SESSION_START, ON_EARLIER_STEP } PurgeRule;

// A scalar at steps 1, 2 and so on. It fails at a step that comes twice; a missing one is infinite.
Series shown_series(const char *out, const char *tag, PurgeRule purge_rule);
