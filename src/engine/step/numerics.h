// What MXFP8 did to each linear layer's input, weight and gradient in the step just measured.
#pragma once

#include "engine/step/engine.h"

// Collective: gives every rank the sums over all.
void numerics_join(const ParamTable *params, Comm *comm);

// A JSON object: {LAYER: {OPERAND: {"underflow": share of non-zero values lost, "error":
// relative}}}. The caller frees it.
char *numerics_json(const ParamTable *params);

// Names the operands with the most underflow and the largest error.
void numerics_note_worst(const ParamTable *params, const Notes *notes);

// Collective, straight after that step. The caller frees the result.
char *diagnose_skip(Engine *engine, const Losses *losses);
