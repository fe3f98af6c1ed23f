#include "run/train/weights.h"

#include "run/checkpoint/checkpoint.h"

#include <math.h>
#include <stdlib.h>

static bool is_imported(const Import *import, const Slice *slice) {
    return import->source && slice->tensor.rows &&
           (!strstr(slice->name, ".lora_") ||
            (import->takes_adapters &&
             source_has(import->source, import_name(import, slice->name).text)));
}

static bool find_slice(const Import *import, const Slice *slice, Weight *weight, Error *error) {
    const Shape shape = slice_global_shape(slice);
    return import_find(import, slice->name, &shape, weight, error);
}

typedef struct {
    Import *import;
    const Engine *engine;
    bool leads;
} Fitting;

// They are not in the engine, and rank 0 will keep them in the run's base.
static bool check_idle_mtp(const Import *import, Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < import->inventory.count; i++) {
        const Listed *item = &import->inventory.items[i];
        Weight weight;
        ok = !import_is_mtp(import, item->name) || item->role == ROLE_ADAPTER ||
             (import_find(import, item->name, &item->shape, &weight, error) &&
              weight_verify(&weight, box_of_shape(item->shape), error));
    }
    return ok;
}

static bool check_own_slices(void *context, WeightSource *source, Error *error) {
    const Fitting *fitting = context;
    const Engine *engine = fitting->engine;
    Import *import = fitting->import;
    import_free(import);
    bool ok = import_match(import, source, recipe_of(engine->settings),
                           engine->trains && recipe_of(engine->settings)->checkpoint.every, error);
    for (size_t i = 0; ok && i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        for (int64_t j = 0; ok && j < param_slice_count(param); j++) {
            const Slice slice = param_slice(param, j, param_own_value(param), "");
            Weight weight;
            ok = !is_imported(import, &slice) || (find_slice(import, &slice, &weight, error) &&
                                                  weight_verify(&weight, slice_box(&slice), error));
        }
    }
    return ok &&
           (!fitting->leads || mtp_layer_count(engine->settings) || check_idle_mtp(import, error));
}

bool origin_open(Origin *origin, const char *name, const Engine *engine, Comm *comm,
                 const Notes *notes, Error *error) {
    *origin = (Origin){0};
    const SourceRequest request = {name, .check = check_own_slices,
                                   .context = &(Fitting){&origin->import, engine, comm->rank == 0}};
    if (!source_open(&origin->source, request, comm, notes, error))
        return false;
    if (origin->source.step)
        note(notes, "the weights are those of step %lld of %s", (long long)origin->source.step,
             name);
    import_note(&origin->import, notes);
    return true;
}

void origin_close(Origin *origin) {
    import_free(&origin->import);
    source_close(&origin->source);
}

// A tensor is seen to by the rank with its first element, which has already fetched its file.
// Without LoRA, a router's bias moves although it has no gradient.
bool origin_keep(const Origin *origin, const Engine *engine, const Tokenizer *tokenizer,
                 const ChatFormat *chat, const RunFolder *folder, Comm *comm, const Notes *notes,
                 Error *error) {
    json_t *trained = json_object(), *own = json_object();
    for (size_t i = 0; origin->import.source && i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        const bool moves = !param->spec.frozen ||
                           (!engine->settings->lora.rank && param->spec.group != GROUP_INDEXER);
        for (int64_t j = 0; j < param_slice_count(param); j++) {
            const Slice slice = param_slice(param, j, param_own_value(param), "");
            if (moves)
                json_object_set_new(trained, slice.name, json_true());
            if (slice.tensor.rows && slice.tensor.cols && !slice.offset[0] && !slice.offset[1])
                json_object_set_new(own, slice.name, json_true());
        }
    }
    const BaseRequest request = {
        recipe_of(engine->settings), &origin->import, tokenizer, chat, trained, own,
        folder->on_bucket,           folder->lease};
    const bool ok = base_write(&request, comm, notes, error);
    json_decref(trained);
    json_decref(own);
    return ok;
}

static bool read_rows(const Weight *weight, Box box, bool must_be_finite, Device *device,
                      Tensor out, Error *error) {
    float *values = reallocate(NULL, (size_t)box_elements(box), sizeof *values);
    bool ok = weight_read(weight, box, values, error);
    for (int64_t i = 0; ok && must_be_finite && i < box_elements(box); i++)
        ok =
            isfinite(values[i]) || fail_input(error, "%s: %s is not finite",
                                              archive_path(weight->own.archive, weight->own.values),
                                              weight->own.values->name);
    if (ok)
        device_write(device, out, values);
    free(values);
    return ok;
}

static bool start_slice(Engine *engine, const Import *import, const Param *param,
                        const Slice *slice, Tensor staging, Error *error) {
    const bool imported = is_imported(import, slice);
    Weight weight;
    if (imported && !find_slice(import, slice, &weight, error))
        return false;
    const Recipe *recipe = recipe_of(engine->settings);
    const int64_t cols = param->cols.count, step = transfer_rows(cols);
    for (int64_t row = 0; row < slice->tensor.rows; row += step) {
        const int64_t rows = min_i64(step, slice->tensor.rows - row);
        const Tensor weights = tensor_reshape(tensor_cols(staging, 0, rows * cols), cols);
        // A frozen tensor may only steer choices, and then no later check would notice a NaN.
        if (!imported)
            param_initial_rows(&engine->device, param, slice, row, (uint64_t)recipe->train.seed,
                               (float)recipe->model.initializer_range, weights);
        else if (!read_rows(&weight, box_chunk(slice_box(slice), slice->offset[0] + row, rows),
                            param->spec.frozen, &engine->device, weights, error))
            return false;
        if (engine->trains)
            optimizer_start_rows(&engine->optimizer, param, slice->first_row + row, weights);
        else
            op_convert(&engine->device,
                       &(ConvertArgs){tensor_rows(slice->tensor, row, rows), weights});
    }
    return true;
}

bool weights_start(Engine *engine, const Origin *origin, Error *error) {
    const ArenaMark mark = scratch_mark(&engine->device);
    const Tensor staging = engine_take_staging_buffer(engine);
    bool ok = true;
    for (size_t i = 0; ok && i < engine->model.params.count; i++) {
        const Param *param = engine->model.params.items[i];
        for (int64_t j = 0; ok && j < param_slice_count(param); j++) {
            const Slice slice = param_slice(param, j, param_own_value(param), "");
            ok = start_slice(engine, &origin->import, param, &slice, staging, error);
        }
    }
    device_release(&engine->device, mark);
    return ok;
}
