// Each op's contract on shapes, and the work it does, the same for every back end.
#pragma once

#include "backend/ops.h"

typedef struct {
    double flops; // two for each multiply-add of a matrix product, none for recomputed ones
    double bytes; // of the arguments, each counted once per read and once per write
} OpCost;

// These abort if the shapes do not fit together.
#define X(op, Args) OpCost op##_cost(const Args *args);
FOR_EACH_OP(X)
#undef X
