// Measures what each op takes on this machine, by training small models of many shapes.
#pragma once

#include "engine/backend/backend.h"
#include "tools/plan/hardware.h"

typedef struct {
    const char *const *shapes; // each is settings with spaces between
    size_t count;
    double seconds_each; // or three steps, if they take longer
} Calibration;

extern const Calibration FULL_CALIBRATION;

// Fills in the hardware's `seconds`, for the ops that the shapes have, and its scaling with
// threads.
bool calibrate(Hardware *hardware, const Backend *backend, const Calibration *calibration,
               const Notes *notes, Error *error);
