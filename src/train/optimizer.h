// AdamW over the parameter table, with FP32 master weights behind BF16 ones.
#pragma once

#include "config/recipe.h"
#include "model/params.h"

// All absent for a frozen parameter.
typedef struct {
    Tensor master; // the parameter's own value, if that is F32
    Tensor m, v;
} ParamState;

typedef struct {
    const OptimizerSettings *settings;
    ParamTable *params;
    ParamState *states;           // one for each parameter
    Tensor squares;               // F64 [1, 1]
    int64_t updates[GROUP_COUNT]; // applied so far; skipped steps do not count
} Optimizer;

void optimizer_create(Optimizer *optimizer, ParamTable *params, const OptimizerSettings *settings);
void optimizer_free(Optimizer *optimizer);

// Starts rows of a parameter from the F32 `weights`, with no history.
void optimizer_start_rows(Optimizer *optimizer, const Param *param, int64_t first_row,
                          Tensor weights);

// These pass over parameters that this step gave no gradient.
double optimizer_grad_norm(Optimizer *optimizer);
void optimizer_update(Optimizer *optimizer, double rate, double grad_norm);

// Every tensor that a checkpoint must hold. After loading them, call optimizer_restore().
SliceList optimizer_state(const Optimizer *optimizer);
void optimizer_restore(Optimizer *optimizer);
