// Measures what each op takes on this machine, by training small models of many shapes.
#pragma once

#include "backend/backend.h"
#include "plan/hardware.h"

// Fills in the hardware's `seconds` and its scaling with threads. Each shape gets about `patience`
// seconds, or three steps if they take longer.
bool calibrate(Hardware *hardware, const Backend *backend, double patience, const Notes *notes,
               Error *error);
