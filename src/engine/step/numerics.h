// Numerical diagnostics: MXFP8's quantization error in each linear layer, and the cause of a NaN.
#pragma once

#include "engine/step/engine.h"

// Collective. All-reduces the quantization statistics that the last step collected.
void numerics_all_reduce(const ParamTable *params, Comm *comm);

// Returns {LAYER: {OPERAND: {"underflow": fraction of non-zero values that became zero, "error":
// relative error}}} as JSON text. The caller frees it.
char *numerics_json(const ParamTable *params);

// Names the operands with the most underflow and the largest error.
void numerics_note_worst(const ParamTable *params, const Notes *notes);

// Collective. Explains the last step's non-finite loss or gradient. The caller frees the result.
char *diagnose_skip(Engine *engine, const Losses *losses);
