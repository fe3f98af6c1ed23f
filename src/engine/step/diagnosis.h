// What made a step non-finite.
#pragma once

#include "engine/step/engine.h"

// Collective, straight after that step. The caller frees the result.
char *diagnose_skip(Engine *engine, const Losses *losses);
