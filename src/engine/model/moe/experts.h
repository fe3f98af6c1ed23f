// A rank's routed experts, on rows that have been sorted into slots.
#pragma once

#include "engine/model/mlp.h"

typedef struct {
    Tensor offsets;      // I32 [1, experts + 1]
    Tensor slots;        // I32 [rows, K]; -1 for an expert that is elsewhere
    Tensor slot_rows;    // I32, with room for the most slots that there can be
    Tensor slot_weights; // F32, likewise
    int64_t unused;      // of that room
} ExpertSlots;

// What the up projection hands to the down projection.
typedef struct {
    Tensor gate_up; // [slots, 2 * width]
    Tensor gated;   // optional: its SwiGLU
} ExpertActivations;

// It may take scratch memory.
ExpertActivations routed_activations(const Pass *pass, const Mlp *experts, Tensor gate_up);

void routed_up(const Pass *pass, const Mlp *experts, const ExpertSlots *slots,
               ExpertActivations activations, Tensor x);

// out = addend + each row's weighted outputs. The addend is optional.
void routed_down(const Pass *pass, const Mlp *experts, const ExpertSlots *slots, Tensor out,
                 ExpertActivations activations, Tensor addend);

typedef struct {
    Tensor dx, addend; // dx may be either dy or the addend, which is optional
    Tensor dslot_weights;
    Tensor dy, x, gate_up; // the last is destroyed
} RoutedGradients;

void routed_backward(const Pass *pass, const Mlp *experts, const ExpertSlots *slots,
                     const RoutedGradients *g);
