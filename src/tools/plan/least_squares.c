#include "tools/plan/least_squares.h"

#include <math.h>

void least_squares_add(LeastSquares *fit, const double *factors, int count, double target,
                       double weight) {
    for (int i = 0; i < count; i++) {
        fit->targets[i] += weight * factors[i] * target;
        for (int j = 0; j < count; j++)
            fit->products[i][j] += weight * factors[i] * factors[j];
    }
}

// By coordinate descent, which needs no scaling and bears factors that nearly repeat each other.
void least_squares_solve(const LeastSquares *fit, const double *least, double *unknowns,
                         int count) {
    enum { SWEEPS = 20000 };
    for (int i = 0; i < count; i++)
        unknowns[i] = least[i];
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
        for (int i = 0; i < count; i++) {
            double residual = fit->targets[i];
            for (int j = 0; j < count; j++)
                residual -= fit->products[i][j] * unknowns[j];
            if (fit->products[i][i] > 0)
                unknowns[i] = fmax(least[i], unknowns[i] + residual / fit->products[i][i]);
        }
    }
}
