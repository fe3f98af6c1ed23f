#include "model/params.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"

Scope scope_within(Scope outer, const char *name) {
    Scope inner = {.table = outer.table, .mxfp8 = outer.mxfp8};
    const int length = snprintf(inner.prefix, sizeof inner.prefix, "%s%s.", outer.prefix, name);
    REQUIRE(length < (int)sizeof inner.prefix);
    return inner;
}

Scope scope_numbered(Scope outer, const char *name, int64_t number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%lld", (long long)number);
    return scope_within(scope_within(outer, name), digits);
}

static bool is_vector(const ParamSpec *spec) {
    return spec->parts[0].rows == 0;
}

static int64_t part_count(const ParamSpec *spec) {
    return spec->parts[1].name ? 2 : 1;
}

static int64_t rows_per_expert(const ParamSpec *spec) {
    return max_i64(spec->parts[0].rows + spec->parts[1].rows, 1);
}

bool param_is_small(const Param *param) {
    return param->spec.fp32 || is_vector(&param->spec);
}

static bool is_streamed(const Param *param) {
    return param->table->stream.take && !param->spec.frozen && !param_is_small(param);
}

Param *param_add(Scope scope, ParamSpec spec) {
    ParamTable *table = scope.table;
    Param *param = allocate(1, sizeof *param);
    *param = (Param){.table = table, .spec = spec, .index = table->count};
    memcpy(param->prefix, scope.prefix, sizeof param->prefix);
    table->items = reallocate(table->items, table->count + 1, sizeof(Param *));
    table->items[table->count++] = param;

    const int64_t rows = max_i64(spec.experts, 1) * rows_per_expert(&spec);
    const Dtype dtype = param_is_small(param) ? DTYPE_F32 : table->dtype;
    const char *name = spec.parts[0].name;
    param->value = device_tensor(table->device, MEMORY_WEIGHTS, name, dtype, rows, spec.cols);
    if (!spec.frozen && !is_streamed(param))
        param->grad =
            device_tensor(table->device, MEMORY_GRADIENTS, name,
                          param_is_small(param) ? DTYPE_F32 : table->grad_dtype, rows, spec.cols);
    param->mxfp8 = scope.mxfp8 && !param_is_small(param);
    if (param->mxfp8)
        param->numerics = device_tensor(table->device, MEMORY_BUFFERS, "numerics", DTYPE_F64,
                                        OPERANDS, MX_STATISTICS);
    return param;
}

void params_free(ParamTable *table) {
    for (size_t i = 0; i < table->count; i++)
        free(table->items[i]);
    free(table->items);
    *table = (ParamTable){0};
}

bool param_decays(const Param *param) {
    return !is_vector(&param->spec);
}

void params_start_step(ParamTable *table) {
    for (size_t i = 0; i < table->count; i++) {
        table->items[i]->grad_started = false;
        if (tensor_present(table->items[i]->numerics))
            device_zero(table->device, table->items[i]->numerics);
    }
}

bool param_grad_accumulates(Param *param) {
    const bool started = param->grad_started;
    param->grad_started = true;
    return started;
}

Tensor param_grad_to_add(Device *device, Param *param) {
    if (!param_grad_accumulates(param))
        device_zero(device, param->grad);
    return param->grad;
}

GradHold grad_hold(Param *param) {
    return grad_hold_range(param->table, param->index, param->index + 1);
}

GradHold grad_hold_range(ParamTable *table, size_t first, size_t end) {
    const GradHold hold = {table, first, end, scratch_mark(table->device)};
    for (size_t i = first; i < end; i++) {
        Param *param = table->items[i];
        if (is_streamed(param) && param->holds++ == 0) {
            REQUIRE(!param->grad_started); // else it was handed on before it was whole
            param->grad = scratch_tensor(table->device, "streamed gradient", table->grad_dtype,
                                         param->value.rows, param->value.cols);
        }
    }
    return hold;
}

void grad_release(GradHold hold) {
    for (size_t i = hold.first; i < hold.end; i++) {
        Param *param = hold.table->items[i];
        if (is_streamed(param) && --param->holds == 0) {
            if (param->grad_started)
                hold.table->stream.take(hold.table->stream.context, param);
            param->grad = (Tensor){0};
        }
    }
    device_release(hold.table->device, hold.mark);
}

int64_t param_slice_count(const Param *param) {
    return max_i64(param->spec.experts, 1) * part_count(&param->spec);
}

Slice param_slice(const Param *param, int64_t index, Tensor whole, const char *label) {
    const ParamSpec *spec = &param->spec;
    const int64_t expert = index / part_count(spec), part = index % part_count(spec);
    const int64_t rows = max_i64(spec->parts[part].rows, 1);
    Slice slice = {
        .rank = is_vector(spec) ? 1 : 2,
        .shape = {rows, spec->cols},
        .first_row = expert * rows_per_expert(spec) + (part ? spec->parts[0].rows : 0),
    };
    slice.tensor = tensor_rows(whole, slice.first_row, rows);
    char number[24] = "";
    if (spec->experts)
        snprintf(number, sizeof number, "%lld.", (long long)expert);
    const int length = snprintf(slice.name, sizeof slice.name, "%s%s%s%s", label, param->prefix,
                                number, spec->parts[part].name);
    REQUIRE(length < (int)sizeof slice.name);
    return slice;
}

void slices_add_param(SliceList *list, const Param *param, Tensor whole, const char *label) {
    const int64_t count = param_slice_count(param);
    list->items = reallocate(list->items, list->count + (size_t)count, sizeof *list->items);
    for (int64_t i = 0; i < count; i++)
        list->items[list->count++] = param_slice(param, i, whole, label);
}

void slices_free(SliceList *list) {
    free(list->items);
    *list = (SliceList){0};
}

void param_initial_rows(Device *device, const Param *param, const Slice *slice, int64_t first_row,
                        uint64_t seed, float deviation, Tensor out) {
    REQUIRE(out.cols == slice->shape[1]);
    if (param->spec.init == INIT_NORMAL)
        op_fill_normal(device,
                       &(FillNormalArgs){.out = out,
                                         .key = random_key(seed, slice->name),
                                         .first = (slice->offset[0] + first_row) * slice->shape[1],
                                         .scale = deviation});
    else
        op_fill(device, &(FillArgs){out, param->spec.init == INIT_ONES ? 1 : 0});
}
