#include "engine/model/slices.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"

static int64_t part_count(const ParamSpec *spec) {
    return spec->parts[1].name ? 2 : 1;
}

int64_t param_slice_count(const Param *param) {
    return param->spec.tied_to ? 0 : max_i64(param->spec.experts, 1) * part_count(&param->spec);
}

Slice param_slice(const Param *param, int64_t index, Tensor own, const char *label) {
    const ParamSpec *spec = &param->spec;
    const int64_t expert = index / part_count(spec), part = index % part_count(spec);
    const Range *parts = param->part_rows;
    const Range rows = {(expert - param->experts.first) * (parts[0].count + parts[1].count) +
                            part * parts[0].count,
                        parts[part].count};
    const Range owned = range_overlap(rows, param->own);
    Slice slice = {
        .rank = spec->parts[0].rows ? 2 : 1,
        .shape = {max_i64(spec->parts[part].rows, 1), spec->cols},
        .offset = {parts[part].first + owned.first - rows.first, param->cols.first},
        .first_row = owned.first,
    };
    if (owned.count)
        slice.tensor = tensor_rows(own, owned.first - param->own.first, owned.count);
    char number[24] = "";
    if (spec->experts)
        snprintf(number, sizeof number, "%lld.", (long long)expert);
    const char *name = spec->parts[part].name;
    const int length =
        spec->lora_matrix
            ? snprintf(slice.name, sizeof slice.name, "%s%s%s%.*s.%s.weight", label, param->prefix,
                       number, (int)strcspn(name, "."), name, spec->lora_matrix)
            : snprintf(slice.name, sizeof slice.name, "%s%s%s%s", label, param->prefix, number,
                       name);
    REQUIRE(length < (int)sizeof slice.name);
    return slice;
}

void slices_add_param(SliceList *list, const Param *param, Tensor own, const char *label) {
    const int64_t count = param->own.count ? param_slice_count(param) : 0;
    list->items = reallocate(list->items, list->count + (size_t)count, sizeof *list->items);
    for (int64_t i = 0; i < count; i++) {
        list->items[list->count] = param_slice(param, i, own, label);
        list->count += list->items[list->count].tensor.rows > 0;
    }
}

void slices_free(SliceList *list) {
    free(list->items);
    *list = (SliceList){0};
}

void param_initial_rows(Device *device, const Param *param, const Slice *slice, int64_t first_row,
                        uint64_t seed, float deviation, Tensor out) {
    if (param->spec.init == INIT_NORMAL)
        op_fill_normal(device,
                       &(FillNormalArgs){.out = out,
                                         .key = random_key(seed, slice->name),
                                         .first = (slice->offset[0] + first_row) * slice->shape[1] +
                                                  slice->offset[1],
                                         .scale = param->spec.deviation > 0 ? param->spec.deviation
                                                                            : deviation,
                                         .skipped = slice->shape[1] - out.cols});
    else
        op_fill(device, &(FillArgs){out, param->spec.init == INIT_ONES ? 1 : 0});
}
