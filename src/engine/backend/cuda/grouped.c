// The experts' products. In MXFP8 their factors are first quantised into the workspace.
//
// Rounding weights in a tile instead would be done again for each 128 rows, and through shared
// memory, which the product already keeps almost full.
#include "engine/backend/cuda/grouped.h"

#include "engine/backend/cuda/library.h"
#include "engine/backend/cuda/staging.h"
#include "engine/backend/gating.h"

static int64_t count_experts(Tensor offsets) {
    return offsets.cols - 1;
}

static int64_t used_rows(const GroupedMatmulArgs *a) {
    return a->out.rows - a->spare_rows;
}

// x, or what it is made from.
static GroupedFactor input_of(const GroupedMatmulArgs *a) {
    const SwigluArgs *before = &a->gating.before;
    const bool gated = tensor_present(before->out);
    return (GroupedFactor){.values = gated ? before->gate_up : a->x,
                           .gated = gated,
                           .gate_scale = gated ? before->scale : (Tensor){0}};
}

// Returns the op for the experts from `first` on whose weights it has quantised.
static GroupedMatmulArgs quantize_weights(const GroupedMatmulArgs *a, const GroupedWorkspace *room,
                                          int64_t first) {
    const int64_t experts = count_experts(a->offsets), rows_each = a->weights.rows / experts,
                  count = min_i64(room->experts_at_once, experts - first);
    GroupedMatmulArgs some = *a;
    some.offsets = tensor_cols(a->offsets, first, count + 1);
    some.weights = tensor_rows(a->weights, first * rows_each, count * rows_each);
    quantize_groups(room->weights, &(GroupedFactor){.values = some.weights,
                                                    .rows = some.weights.rows,
                                                    .down = !a->transpose,
                                                    .offsets = some.offsets,
                                                    .rows_each = rows_each});
    return some;
}

// A row is rounded alike wherever it goes, so that is done once, before it is gathered.
static void apply_rounded(const GroupedMatmulArgs *a, const GroupedWorkspace *room) {
    const int64_t experts = count_experts(a->offsets), rows = used_rows(a);
    GroupedFactor x = input_of(a);
    x.rows = x.rows_each = tensor_present(a->x_rows) ? a->x.rows : rows;
    quantize_groups(room->x, &x);
    for (int64_t first = 0; first < experts; first += room->experts_at_once) {
        GroupedMatmulArgs some = quantize_weights(a, room, first);
        some.x = room->x.rounded;
        some.weights = room->weights.rounded;
        multiply_groups(&some, room,
                        min_i64(rows, ceil_div(2 * rows * room->experts_at_once, experts)));
    }
}

static void multiply_natively(const Backend *backend, const NativeWorkspace *room, Tensor out,
                              PackedMx left, PackedMx right, bool accumulate) {
    const Tensor addend = accumulate ? out : (Tensor){0};
    if (tensor_present(room->sums)) {
        const Tensor sums = tensor_rows(room->sums, 0, out.rows);
        library_multiply_packed(backend, sums, left, right, (Tensor){0}, room->library);
        add_sums(out, sums, addend);
    } else {
        library_multiply_packed(backend, out, left, right, addend, room->library);
    }
}

// The library takes its shapes from the host, which waits for them while the GPU quantises.
static void apply_natively(const Backend *backend, const GroupedMatmulArgs *a,
                           const GroupedWorkspace *room) {
    const int64_t experts = count_experts(a->offsets), rows_each = a->weights.rows / experts;
    const int32_t *offsets = peek_start(backend, a->offsets);
    GroupedFactor x = input_of(a);
    x.index = a->x_rows;
    x.rows = used_rows(a);
    x.offsets = a->offsets;
    quantize_groups(room->x, &x);
    for (int64_t e = 0; e < experts; e++) {
        const int64_t place = e % room->experts_at_once;
        if (place == 0)
            quantize_weights(a, room, e);
        if (e == 0)
            peek_finish(backend);
        const Tensor out = tensor_rows(a->out, offsets[e], offsets[e + 1] - offsets[e]);
        if (out.rows)
            multiply_natively(backend, &room->native, out,
                              packed_group(room->x.packed, first_strip(offsets[e], e, PACKED_TILE),
                                           out.rows, a->x.cols, false),
                              packed_group(room->weights.packed,
                                           place * ceil_div(rows_each, PACKED_TILE), rows_each,
                                           a->weights.cols, !a->transpose),
                              a->accumulate);
    }
}

void cuda_grouped_matmul(const Backend *backend, const GroupedMatmulArgs *a, Workspace *workspace) {
    const GroupedWorkspace room = grouped_workspace(backend, a, workspace);
    const Gating *gating = &a->gating;
    if (!used_rows(a))
        return;
    if (!a->mxfp8) {
        gate_before(backend, gating);
        multiply_groups(a, &room, used_rows(a));
    } else if (gpu_family(backend)->native_mxfp8) {
        apply_natively(backend, a, &room);
    } else {
        apply_rounded(a, &room);
    }
    if (tensor_present(room.dscale_parts))
        sum_across(gating->backward.dscale, room.dscale_parts);
    else if (room.fused == FUSED_NOTHING && tensor_present(gating->backward.dy))
        swiglu_both_ways(&gating->backward, gating->after.out);
    else if (room.fused == FUSED_NOTHING)
        gate_after(backend, gating);
}

static void quantize_both(const GroupedWeightGradArgs *a, const WeightGradWorkspace *room) {
    const int64_t rows = weight_grad_rows(a) - a->spare_rows;
    quantize_groups(room->dy, &(GroupedFactor){a->dy, a->dy_rows, rows, true, a->offsets});
    quantize_groups(room->x, &(GroupedFactor){a->x, a->x_rows, rows, true, a->offsets});
}

static void sum_natively(const Backend *backend, const GroupedWeightGradArgs *a,
                         const WeightGradWorkspace *room) {
    const int32_t *offsets = peek_start(backend, a->offsets);
    quantize_both(a, room);
    peek_finish(backend);
    for (int64_t e = 0; e < count_experts(a->offsets); e++) {
        const Tensor grad = tensor_rows(a->grad, e * a->dy.cols, a->dy.cols);
        const int64_t rows = offsets[e + 1] - offsets[e],
                      strip = first_strip(offsets[e], e, PACKED_TILE);
        if (rows)
            multiply_natively(backend, &room->native, grad,
                              packed_group(room->dy.packed, strip, rows, a->dy.cols, true),
                              packed_group(room->x.packed, strip, rows, a->x.cols, true),
                              a->accumulate);
        else if (!a->accumulate)
            cuda_fill(backend, &(FillArgs){grad}, NULL);
    }
}

void cuda_grouped_weight_grad(const Backend *backend, const GroupedWeightGradArgs *a,
                              Workspace *workspace) {
    if (!a->mxfp8) {
        sum_group_gradients(a);
        return;
    }
    const WeightGradWorkspace room = weight_grad_workspace(backend, a, workspace);
    if (gpu_family(backend)->native_mxfp8) {
        sum_natively(backend, a, &room);
        return;
    }
    quantize_both(a, &room);
    sum_group_gradients(&(GroupedWeightGradArgs){.grad = a->grad,
                                                 .dy = room.dy.rounded,
                                                 .x = room.x.rounded,
                                                 .offsets = a->offsets,
                                                 .accumulate = a->accumulate});
}
