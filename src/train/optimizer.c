#include "train/optimizer.h"

#include <math.h>
#include <stdlib.h>

static Tensor state_like(Device *device, const char *name, Tensor value) {
    return device_tensor(device, MEMORY_OPTIMIZER, name, DTYPE_F32, value.rows, value.cols);
}

void optimizer_create(Optimizer *optimizer, ParamTable *params, const OptimizerSettings *settings) {
    Device *device = params->device;
    *optimizer = (Optimizer){.settings = settings,
                             .params = params,
                             .states = allocate(params->count, sizeof(ParamState))};
    for (size_t i = 0; i < params->count; i++) {
        const Tensor value = params->items[i]->value;
        ParamState *state = &optimizer->states[i];
        if (params->items[i]->spec.frozen)
            continue;
        state->master =
            value.dtype == DTYPE_F32 ? value : state_like(device, "master weights", value);
        state->m = state_like(device, "first moments", value);
        state->v = state_like(device, "second moments", value);
    }
    optimizer->squares = device_tensor(device, MEMORY_BUFFERS, "gradient squares", DTYPE_F64, 1, 1);
}

void optimizer_free(Optimizer *optimizer) {
    free(optimizer->states);
    *optimizer = (Optimizer){0};
}

static bool has_own_master(const Param *param) {
    return !param->spec.frozen && param->value.dtype != DTYPE_F32;
}

void optimizer_start_rows(Optimizer *optimizer, const Param *param, int64_t first_row,
                          Tensor weights) {
    Device *device = optimizer->params->device;
    const ParamState *state = &optimizer->states[param->index];
    if (has_own_master(param))
        op_convert(device,
                   &(ConvertArgs){tensor_rows(state->master, first_row, weights.rows), weights});
    if (!param->spec.frozen) {
        device_zero(device, tensor_rows(state->m, first_row, weights.rows));
        device_zero(device, tensor_rows(state->v, first_row, weights.rows));
    }
}

double optimizer_grad_norm(Optimizer *optimizer) {
    const ParamTable *params = optimizer->params;
    device_zero(params->device, optimizer->squares);
    for (size_t i = 0; i < params->count; i++) {
        if (params->items[i]->grad_started)
            op_reduce(params->device,
                      &(ReduceArgs){optimizer->squares, params->items[i]->grad, true});
    }
    double squares;
    device_read(params->device, &squares, optimizer->squares);
    return sqrt(squares);
}

static AdamwRule rule_for(const Optimizer *optimizer, const Param *param, double rate,
                          double grad_norm) {
    const OptimizerSettings *s = optimizer->settings;
    const double count = (double)(optimizer->updates[param->spec.group] + 1);
    return (AdamwRule){
        .grad_scale = s->clip > 0 ? (float)fmin(1, s->clip / (grad_norm + 1e-6)) : 1,
        .m_rate = (float)(1 - s->beta1),
        .v_rate = (float)(1 - s->beta2),
        .shrink = param_decays(param) ? (float)(1 - rate * s->weight_decay) : 1,
        .step_size = (float)(rate / (1 - pow(s->beta1, count))),
        .v_correction = (float)(1 / sqrt(1 - pow(s->beta2, count))),
        .epsilon = (float)s->eps,
    };
}

void optimizer_update(Optimizer *optimizer, double rate, double grad_norm) {
    bool updated[GROUP_COUNT] = {0};
    for (size_t i = 0; i < optimizer->params->count; i++) {
        const Param *param = optimizer->params->items[i];
        const ParamState *state = &optimizer->states[i];
        if (!param->grad_started)
            continue;
        updated[param->spec.group] = true;
        op_adamw(optimizer->params->device,
                 &(AdamwArgs){.master = state->master,
                              .m = state->m,
                              .v = state->v,
                              .grad = param->grad,
                              .rounded = has_own_master(param) ? param->value : (Tensor){0},
                              .rule = rule_for(optimizer, param, rate, grad_norm)});
    }
    for (int group = 0; group < GROUP_COUNT; group++)
        optimizer->updates[group] += updated[group];
}

SliceList optimizer_state(const Optimizer *optimizer) {
    SliceList slices = {0};
    for (size_t i = 0; i < optimizer->params->count; i++) {
        const Param *param = optimizer->params->items[i];
        const ParamState *state = &optimizer->states[i];
        slices_add_param(&slices, param, has_own_master(param) ? state->master : param->value, "");
        if (!param->spec.frozen) {
            slices_add_param(&slices, param, state->m, "adam_m.");
            slices_add_param(&slices, param, state->v, "adam_v.");
        }
    }
    return slices;
}

void optimizer_restore(Optimizer *optimizer) {
    for (size_t i = 0; i < optimizer->params->count; i++) {
        const Param *param = optimizer->params->items[i];
        if (has_own_master(param))
            op_convert(optimizer->params->device,
                       &(ConvertArgs){param->value, optimizer->states[i].master});
    }
}
