#include "train/muon.h"

#include <math.h>

// Five Newton-Schulz steps, X = a X + (b A + c A^2) X with A = X X^T, on X over its norm. A tall
// matrix is multiplied from the other side, so that A is the smaller square.
static Tensor orthogonalised(Optimizer *optimizer, Tensor direction) {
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

static void update_matrix(Optimizer *optimizer, const Param *param, int64_t first_row, int64_t rows,
                          double grad_scale) {
    Device *device = optimizer->params->device;
    const OptimizerSettings *s = &optimizer->recipe->optimizer;
    const ArenaMark mark = scratch_mark(device);
    const Tensor grad = tensor_rows(param->grad, first_row, rows);
    const Tensor momentum = tensor_rows(optimizer->states[param->index].m, first_row, rows);
    const Tensor direction = scratch_tensor(device, "muon momentum", DTYPE_F32, rows, grad.cols);
    BlendArgs blend = {.out = direction,
                       .x = momentum,
                       .a = (float)s->momentum,
                       .y = grad,
                       .b = (float)grad_scale};
    op_blend(device, &blend);
    op_convert(device, &(ConvertArgs){momentum, direction});
    blend.x = direction;
    if (s->nesterov)
        op_blend(device, &blend);

    // Kimi's scaling gives the update AdamW's size, so that one learning rate serves both.
    const double size = 0.2 * sqrt((double)max_i64(rows, grad.cols));
    optimizer_change_rows(optimizer, param, first_row, rows, 1 - optimizer->rate * s->weight_decay,
                          -optimizer->rate * size, orthogonalised(optimizer, direction));
    device_release(device, mark);
}

void muon_update(Optimizer *optimizer, const Param *param, double grad_scale) {
    const ParamSpec *spec = &param->spec;
    const bool by_head = spec->head_rows[0] && optimizer->recipe->optimizer.split_heads;
    for (int64_t row = 0; row < param->value.rows;) { // an expert or a head at a time
        for (int part = 0; part < 2; part++) {
            const int64_t rows = by_head ? spec->head_rows[part] : spec->parts[part].rows;
            if (rows)
                update_matrix(optimizer, param, row, rows, grad_scale);
            row += rows;
        }
    }
}

// The rotary key is shared by all heads, so there the query takes the whole factor.
static void clip_head(Optimizer *optimizer, const Mla *mla, int64_t head, double factor) {
    const ModelConfig *c = &optimizer->recipe->model;
    const int64_t nope = c->qk_nope_head_dim, query = head * (nope + c->qk_rope_head_dim);
    optimizer_change_rows(optimizer, mla->query_up, query, nope, sqrt(factor), 0, (Tensor){0});
    optimizer_change_rows(optimizer, mla->query_up, query + nope, c->qk_rope_head_dim, factor, 0,
                          (Tensor){0});
    optimizer_change_rows(optimizer, mla->latent_up, head * (nope + c->v_head_dim), nope,
                          sqrt(factor), 0, (Tensor){0});
}

void muon_clip_heads(Optimizer *optimizer, const Model *model) {
    const double limit = optimizer->recipe->optimizer.qk_clip;
    for (int64_t i = 0; i < model->layer_count; i++) {
        const Mla *mla = &model->layers[i].mla;
        for (int64_t head = 0; head < mla->largest_logits.cols; head++) {
            float largest;
            device_read(model->device, &largest, tensor_cols(mla->largest_logits, head, 1));
            if (largest > limit)
                clip_head(optimizer, mla, head, limit / largest);
        }
    }
}
