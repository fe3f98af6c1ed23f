#include "checkpoint/pretrained.h"

#include <math.h>
#include <stdlib.h>

#include "checkpoint/transfer.h"

static bool read_index(Pretrained *model, const char *path, Error *error) {
    json_t *index = json_object_read(path, 256 << 20, error);
    model->files = json_incref(json_object_get(index, "weight_map"));
    const bool ok =
        index && (json_is_object(model->files) || fail_input(error, "%s has no weight_map", path));
    json_decref(index);
    return ok;
}

static bool index_lone_file(Pretrained *model, const char *file, Error *error) {
    const SafetensorsReader *reader = shards_open(&model->shards, file, error);
    if (!reader)
        return false;
    model->files = json_object();
    const char *name;
    json_t *entry;
    json_object_foreach (reader->tensors, name, entry)
        json_object_set_new(model->files, name, json_string(file));
    return true;
}

static const SafetensorsReader *find(Pretrained *model, const Slice *slice, StoredTensor *stored,
                                     Error *error) {
    const char *file = json_string_value(json_object_get(model->files, slice->name));
    if (!file) {
        error_set(error, ERROR_INPUT, "%s has no tensor %s", model->shards.folder, slice->name);
        return NULL;
    }
    const SafetensorsReader *reader = shards_open(&model->shards, file, error);
    if (!reader || !safetensors_find(reader, slice->name, stored, error))
        return NULL;
    const Shape wanted = shape_of_rank(slice->rank, slice->shape[0], slice->shape[1]);
    if (!shape_equal(stored->shape, wanted))
        error_set(error, ERROR_INPUT, "%s: %s has shape %s, but the model's config needs %s",
                  reader->path, slice->name, format_shape(stored->shape).text,
                  format_shape(wanted).text);
    else if (!dtype_widens_to_f32(stored->dtype))
        error_set(error, ERROR_INPUT, "%s: %s has type %s; weights must be F32, BF16 or F16",
                  reader->path, slice->name, dtype_name(stored->dtype));
    else
        return reader;
    return NULL;
}

// RoPE's frequencies, and the copies of the embedding and head that an MTP layer may carry.
static bool is_redundant(const char *name) {
    return strstr(name, ".rotary_emb.inv_freq") || strstr(name, ".embed_tokens.weight") ||
           strstr(name, ".shared_head.head.weight");
}

static bool check_unused(Pretrained *model, json_t *unused, int64_t layers, const Notes *notes,
                         Error *error) {
    static const char LAYER[] = "model.layers.";
    long long left_out = 0;
    const char *name;
    json_t *file;
    json_object_foreach (unused, name, file) {
        if (strncmp(name, LAYER, strlen(LAYER)) == 0 &&
            strtoll(name + strlen(LAYER), NULL, 10) >= layers) {
            left_out++;
            continue;
        }
        // transformers stores empty shared experts for a model that has none.
        const SafetensorsReader *reader =
            json_is_string(file) ? shards_open(&model->shards, json_string_value(file), error)
                                 : NULL;
        StoredTensor stored;
        const bool empty = reader && safetensors_find(reader, name, &stored, error) &&
                           shape_elements(stored.shape) == 0;
        if (!empty && !is_redundant(name))
            return fail_input(error, "%s has a tensor that the model's config does not: %s",
                              model->shards.folder, name);
    }
    if (left_out)
        note(notes, "leaving out %lld tensors of model.weights, from layer %lld on", left_out,
             (long long)layers);
    return true;
}

static bool check_tensors(Pretrained *model, const ParamTable *params, int64_t layers,
                          const Notes *notes, Error *error) {
    json_t *unused = json_copy(model->files);
    bool ok = true;
    for (size_t i = 0; ok && i < params->count; i++) {
        const Param *param = params->items[i];
        for (int64_t j = 0; ok && j < param_slice_count(param); j++) {
            const Slice slice = param_slice(param, j, (Tensor){0}, "");
            ok = find(model, &slice, &(StoredTensor){0}, error) != NULL;
            json_object_del(unused, slice.name);
        }
    }
    ok = ok && check_unused(model, unused, layers, notes, error);
    json_decref(unused);
    return ok;
}

bool pretrained_open(Pretrained *model, const char *folder, const ParamTable *params,
                     int64_t layers, const Notes *notes, Error *error) {
    *model = (Pretrained){.shards.folder = string_copy(folder)};
    char *lone = string_format("%s/model.safetensors", folder),
         *index = string_format("%s.index.json", lone);
    bool ok;
    if (path_exists(lone))
        ok = index_lone_file(model, "model.safetensors", error);
    else if (path_exists(index))
        ok = read_index(model, index, error);
    else
        ok = fail_input(error,
                        "%s is not a folder with model.safetensors or model.safetensors.index.json",
                        folder);
    free(index);
    free(lone);
    return (ok && check_tensors(model, params, layers, notes, error)) ||
           fail_within(error, "model.weights");
}

void pretrained_close(Pretrained *model) {
    shards_close(&model->shards);
    json_decref(model->files);
    *model = (Pretrained){0};
}

bool pretrained_read_rows(Pretrained *model, const Slice *slice, int64_t first_row, Device *device,
                          Tensor out, bool must_be_finite, Error *error) {
    REQUIRE(out.dtype == DTYPE_F32);
    StoredTensor stored;
    const SafetensorsReader *reader = find(model, slice, &stored, error);
    float *values = reallocate(NULL, (size_t)tensor_elements(out), sizeof *values);
    const int64_t width = slice->shape[1], step = out.cols == width ? out.rows : 1;
    bool ok = reader;
    for (int64_t row = 0; ok && row < out.rows; row += step)
        ok = safetensors_read_f32(reader, &stored,
                                  (slice->offset[0] + first_row + row) * width + slice->offset[1],
                                  step * out.cols, values + row * out.cols, error);
    for (int64_t i = 0; ok && must_be_finite && i < tensor_elements(out); i++)
        ok = isfinite(values[i]) ||
             fail_input(error, "%s: %s is not finite", reader->path, slice->name);
    if (ok)
        device_write(device, out, values);
    free(values);
    return ok;
}
