// This machine as a profile.
#pragma once

#include "engine/backend/backend.h"
#include "tools/plan/hardware.h"

#define LOCAL_HARDWARE "local"

// From its peaks alone, which give a rough forecast.
Hardware local_hardware(const Backend *backend, Roofline roofline);

// The recipe's cluster.hardware. This machine's has the memory that is available now, and is the
// stored profile if that still suits. Free the hardware whether or not this succeeds.
bool hardware_for(Hardware *hardware, const Recipe *recipe, const Notes *notes, Error *error);
