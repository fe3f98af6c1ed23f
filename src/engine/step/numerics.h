// Numerical diagnostics: MXFP8's quantization error in each linear layer, and the cause of a NaN.
#pragma once

#include "engine/step/engine.h"

// All-reduces the quantization statistics that the last step collected. Every rank must call it.
void numerics_all_reduce(const ParamTable *params, Comm *comm);

// Returns {LAYER: {OPERAND: {"underflow": fraction of non-zero values that became zero, "error":
// relative error}}} as JSON text. The caller frees it.
char *numerics_json(const ParamTable *params);

// Prints a note that names the operands with the most underflow and the largest error.
void numerics_note_worst(const ParamTable *params, const Notes *notes);

// Explains why the last step's loss or gradient was not finite. Every rank must call it, and free
// the result.
char *diagnose_skip(Engine *engine, const Losses *losses);
