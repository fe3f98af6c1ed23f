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

enum { MAX_UNKNOWNS = 8 };

// The normal equations. All zeros is one with no samples.
typedef struct {
    double products[MAX_UNKNOWNS][MAX_UNKNOWNS], targets[MAX_UNKNOWNS];
} LeastSquares;

// A sample of target = the sum of factors[i] x unknowns[i].
void least_squares_add(LeastSquares *fit, const double *features, int count, double target,
                       double weight);

// An unknown that no sample bears on is its least.
void least_squares_solve(const LeastSquares *fit, const double *lower_bounds, double *unknowns,
                         int count);
