#include "engine/model/moe/experts.h"

static Tensor scratch_slots(const Pass *pass, const ExpertSlots *s, const char *name,
                            int64_t width) {
    return scratch_tensor(pass->device, name, pass->dtype, s->slot_rows.rows, width);
}

static Tensor in_use(const ExpertSlots *s, Tensor all) {
    return tensor_rows(all, 0, all.rows - s->unused);
}

static LinearInput by_slot(const ExpertSlots *s, Tensor rows) {
    return (LinearInput){.values = rows, .index = s->slot_rows, .unused_rows = s->unused};
}

// The routing weight is applied before the down projection, not after it. The result is the same
// because the projection is linear. The routing weight's gradient can then be computed without
// saving the experts' outputs.
static LinearInput activation(const ExpertSlots *s, Tensor gate_up) {
    return (LinearInput){
        .values = gate_up, .gated = true, .gate_scale = s->slot_weights, .unused_rows = s->unused};
}

static void sum_slots(const Pass *pass, const ExpertSlots *s, Tensor out, Tensor rows,
                      Tensor addend) {
    op_combine(pass->device, &(CombineArgs){tensor_rows(out, 0, s->slots.rows), in_use(s, rows),
                                            s->slots, addend});
}

// SwiGLU is memory-bound, so it is fused into a kernel that reads or writes the same values anyway.
// In MXFP8 it is fused into the quantization of the down projection's input. In other precisions it
// is fused into the up projection's epilogue, if the back end supports that and the projection has
// no LoRA adapter.
ExpertActivations routed_activations(const Pass *pass, const Mlp *experts, Tensor gate_up) {
    const bool in_epilogue = pass->device->backend.fuses_swiglu && !experts->down->mxfp8;
    return (ExpertActivations){gate_up,
                               in_epilogue ? activation_buffer(pass, gate_up) : (Tensor){0}};
}

void routed_up(const Pass *pass, const Mlp *experts, const ExpertSlots *s, ExpertActivations a,
               Tensor x) {
    experts_forward(
        pass, experts->gate_up, s->offsets, a.gate_up, by_slot(s, x),
        (SwigluArgs){in_use(s, a.gated), in_use(s, a.gate_up), in_use(s, s->slot_weights)});
}

void routed_down(const Pass *pass, const Mlp *experts, const ExpertSlots *s, Tensor out,
                 ExpertActivations a, Tensor addend) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Tensor outputs = scratch_slots(pass, s, "expert outputs", out.cols);
    experts_forward(pass, experts->down, s->offsets, outputs,
                    tensor_present(a.gated)
                        ? (LinearInput){.values = a.gated, .unused_rows = s->unused}
                        : activation(s, a.gate_up),
                    (SwigluArgs){0});
    sum_slots(pass, s, out, outputs, addend);
    device_release(pass->device, mark);
}

void routed_backward(const Pass *pass, const Mlp *experts, const ExpertSlots *s,
                     const RoutedGradients *g) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Tensor dactivation = scratch_slots(pass, s, "expert activation gradient", experts->width),
                 dgate_up = g->gate_up;
    experts_backward(pass, experts->down, s->offsets, dactivation, by_slot(s, g->dy),
                     activation(s, g->gate_up), g->dslot_weights);
    device_release(pass->device, mark);

    const Tensor dinputs = scratch_slots(pass, s, "expert input gradients", g->dx.cols);
    experts_backward(pass, experts->gate_up, s->offsets, dinputs,
                     (LinearInput){.values = dgate_up, .unused_rows = s->unused}, by_slot(s, g->x),
                     (Tensor){0});
    sum_slots(pass, s, g->dx, dinputs, g->addend);
    device_release(pass->device, mark);
}
