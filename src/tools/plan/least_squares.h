// Weighted least squares for a few unknowns, each with a lower bound.
#pragma once

enum { MAX_UNKNOWNS = 8 };

// The normal equations. All zeros is one with no samples.
typedef struct {
    double products[MAX_UNKNOWNS][MAX_UNKNOWNS], targets[MAX_UNKNOWNS];
} LeastSquares;

// A sample of target = the sum of factors[i] x unknowns[i].
void least_squares_add(LeastSquares *fit, const double *factors, int count, double target,
                       double weight);

// An unknown that no sample bears on is its least.
void least_squares_solve(const LeastSquares *fit, const double *least, double *unknowns, int count);
