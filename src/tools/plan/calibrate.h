// Calibration: fits a cost model for each op on this machine, by timing small training runs.
#pragma once

#include "engine/backend/backend.h"
#include "tools/plan/hardware.h"

typedef struct {
    const char *const *shapes; // each describes a run's model, as space-separated settings
    size_t count;
    double seconds_each; // the time to run each shape for; at least three steps are run
} Calibration;

extern const Calibration FULL_CALIBRATION;

// Sets hardware->seconds for the ops that the shapes use, and hardware->cpu.scaling.
bool calibrate(Hardware *hardware, const Backend *backend, const Calibration *calibration,
               const Notes *notes, Error *error);

enum { MAX_UNKNOWNS = 8 };

// The normal equations of a weighted least-squares fit. A zeroed struct has no samples.
typedef struct {
    double gram[MAX_UNKNOWNS][MAX_UNKNOWNS], targets[MAX_UNKNOWNS];
} LeastSquares;

// Adds the sample: target = the sum of features[i] * unknowns[i].
void least_squares_add(LeastSquares *fit, const double *features, int count, double target,
                       double weight);

// Solves with a lower bound on each unknown. An unknown that no sample involves gets its bound.
void least_squares_solve(const LeastSquares *fit, const double *lower_bounds, double *unknowns,
                         int count);
