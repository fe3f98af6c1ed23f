#include "engine/optim/muon.h"

#include <math.h>

// Five Newton-Schulz steps, X = a X + (b A + c A^2) X with A = X X^T, on X over its norm. A tall
// matrix is multiplied from the other side, so that A is the smaller square.
static Tensor orthogonalized(Optimizer *optimizer, Tensor direction) {
    static const float A = 3.4445F, B = -4.7750F, C = 2.0315F;
    Device *device = optimizer->params->device;
    const Dtype dtype = optimizer->params->dtype;
    const bool tall = direction.rows > direction.cols;
    const int64_t side = tall ? direction.cols : direction.rows;
    const Tensor x =
        scratch_tensor(device, "muon direction", dtype, direction.rows, direction.cols);
    const Tensor product = direction; // free once x is made
    const Tensor gram = scratch_tensor(device, "muon gram", dtype, side, side);
    const Tensor square = scratch_tensor(device, "muon gram squared", DTYPE_F32, side, side);

    device_zero(device, optimizer->squares);
    op_reduce(device, &(ReduceArgs){optimizer->squares, direction, true});
    op_blend(device, &(BlendArgs){.out = x, .x = direction, .a = 1, .squares = optimizer->squares});
    for (int step = 0; step < 5; step++) {
        op_matmul(
            device,
            &(MatmulArgs){.out = gram, .a = x, .b = x, .transpose_a = tall, .transpose_b = !tall});
        op_matmul(device, &(MatmulArgs){.out = square, .a = gram, .b = gram});
        op_blend(device, &(BlendArgs){.out = gram, .x = gram, .a = B, .y = square, .b = C});
        op_matmul(device,
                  &(MatmulArgs){.out = product, .a = tall ? x : gram, .b = tall ? gram : x});
        op_blend(device, &(BlendArgs){.out = x, .x = x, .a = A, .y = product, .b = 1});
    }
    return x;
}

// A matrix's rows may have several owners. Each gets all of it, and does the same arithmetic.
static void gather_rows(Optimizer *optimizer, const Param *param, Range rows, Tensor matrix) {
    const Group group = param->replicas;
    const Range own = range_overlap(rows, param->own);
    Exchange exchange = exchange_open(optimizer->comm, CHANNEL_GRADIENTS, group);
    for (int replica = 0; replica < group.size; replica++) {
        const Range theirs = range_overlap(rows, param_share(param, replica));
        if (replica != group.index && theirs.count)
            send_and_receive(optimizer->params->device, &exchange, replica,
                             tensor_rows(matrix, theirs.first - rows.first, theirs.count),
                             tensor_rows(matrix, own.first - rows.first, own.count));
    }
    exchange_now(optimizer->params->device, &exchange);
}

// The same for a matrix that tensor ranks divide. Returns this rank's part of the result.
static Tensor orthogonalized_together(Optimizer *optimizer, ShardAxis axis, Tensor part) {
    Device *device = optimizer->params->device;
    const Group group = optimizer->params->layout->tensor;
    const Tensor stacked = gather_parts(device, optimizer->comm, group, "muon parts", part);
    if (axis == SHARD_ROWS)
        return tensor_rows(orthogonalized(optimizer, stacked), group.index * part.rows, part.rows);
    const Tensor whole =
        orthogonalized(optimizer, parts_side_by_side(device, "muon matrix", stacked, group.size));
    const Tensor own = scratch_tensor(device, "muon part", whole.dtype, part.rows, part.cols);
    device_copy(device, own, tensor_cols(whole, group.index * part.cols, part.cols));
    return own;
}

// Leaves the direction of the step in the rows of `direction` that this rank owns.
static void move_momentum(Optimizer *optimizer, const Param *param, Range rows, Tensor direction,
                          double grad_scale) {
    Device *device = optimizer->params->device;
    const OptimizerSettings *s = &optimizer->settings->optimizer;
    const Range own = range_overlap(rows, param->own);
    const Tensor momentum =
        tensor_rows(optimizer->states[param->index].m, own.first - param->own.first, own.count);
    BlendArgs blend = {
        .out = tensor_rows(direction, own.first - rows.first, own.count),
        .x = momentum,
        .a = (float)s->momentum,
        .y = tensor_rows(param_own_grad(param), own.first - param->own.first, own.count),
        .b = (float)grad_scale};
    op_blend(device, &blend);
    op_convert(device, &(ConvertArgs){momentum, blend.out});
    blend.x = blend.out;
    if (s->nesterov)
        op_blend(device, &blend);
}

// `divided` is the axis along which tensor ranks have the rest of the matrix, if any.
static void update_matrix(Optimizer *optimizer, const Param *param, Range rows, ShardAxis divided,
                          double grad_scale) {
    Device *device = optimizer->params->device;
    const int64_t ranks = optimizer->params->layout->tensor.size, cols = param->cols.count;
    const ArenaMark mark = scratch_mark(device);
    const Tensor direction = scratch_tensor(device, "muon momentum", DTYPE_F32, rows.count, cols);
    move_momentum(optimizer, param, rows, direction, grad_scale);
    gather_rows(optimizer, param, rows, direction);
    const Tensor step = divided == SHARD_NONE
                            ? orthogonalized(optimizer, direction)
                            : orthogonalized_together(optimizer, divided, direction);

    // Kimi's scaling gives the update AdamW's size, so that one learning rate serves both.
    const double size = 0.2 * sqrt((double)max_i64(rows.count * (divided == SHARD_ROWS ? ranks : 1),
                                                   param->spec.cols));
    optimizer_change_rows(optimizer, param, rows.first, rows.count,
                          1 - optimizer->rate * optimizer->settings->optimizer.weight_decay,
                          -optimizer->rate * size, step);
    device_release(device, mark);
}

void muon_update(Optimizer *optimizer, const Param *param, double grad_scale) {
    const ParamSpec *spec = &param->spec;
    const bool by_head = spec->head_rows[0] && optimizer->settings->optimizer.split_heads;
    const bool whole = by_head || spec->experts || optimizer->params->layout->tensor.size == 1;
    for (int64_t row = 0; row < param->rows;) { // an expert or a head at a time
        for (int part = 0; part < 2; part++) {
            const Range rows = {row,
                                by_head ? spec->head_rows[part] : param->part_rows[part].count};
            if (range_overlap(rows, param->own).count)
                update_matrix(optimizer, param, rows, whole ? SHARD_NONE : spec->shard, grad_scale);
            row += rows.count;
        }
    }
}

static void clip_head(Optimizer *optimizer, const Attention *attention, int64_t head,
                      double scale) {
    ClippedRows clipped[MAX_CLIPPED_RANGES];
    const int count =
        attention->kind->clip_head(attention, &optimizer->settings->model, head, scale, clipped);
    for (const ClippedRows *c = clipped; c < clipped + count; c++)
        optimizer_change_rows(optimizer, c->param, c->rows.first, c->rows.count, c->scale, 0,
                              (Tensor){0});
}

void muon_clip_heads(Optimizer *optimizer, const Model *model) {
    enum { PIECE = 256 }; // each read waits for the device
    const double limit = optimizer->settings->optimizer.qk_clip;
    for (int64_t i = 0; i < model->layer_count; i++) {
        const Attention *attention = &model->layers[i].attention;
        const int64_t heads = attention->max_logits.cols;
        float largest[PIECE];
        for (int64_t head = 0; head < heads; head++) {
            if (head % PIECE == 0)
                device_read(model->device, largest,
                            tensor_cols(attention->max_logits, head, min_i64(PIECE, heads - head)));
            if (largest[head % PIECE] > limit)
                clip_head(optimizer, attention, head, limit / largest[head % PIECE]);
        }
    }
}
