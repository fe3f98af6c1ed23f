#include "run/hf/source.h"

#include <stdlib.h>

#include "base/json.h"
#include "config/model_source.h"
#include "config/stored_run.h"
#include "engine/comm/collectives.h"
#include "run/checkpoint/distributed_checkpoint.h"
#include "run/recipe/load.h"

const char BASE_FOLDER[] = "base", BASE_RECORD[] = "moxie-base.json";

enum { RELEASED_BLOCK = 128, MAX_BLOCK = 1 << 16 };

const char *source_resolve(const WeightSource *source, const char *name) {
    const char *original = json_get_string(source->copies, name);
    return original ? original : name;
}

bool source_has(const WeightSource *source, const char *name) {
    name = source_resolve(source, name);
    return archive_has(&source->files, name) || archive_has(&source->trained, name);
}

bool source_find_file(WeightSource *source, const char *file, char **path, Error *error) {
    *path = NULL;
    return !source->files.folder.path ||
           model_folder_find(&source->files.folder, file, path, error);
}

bool source_has_fp8_config(const WeightSource *source) {
    const char *method =
        json_get_string(json_object_get(source->config, "quantization_config"), "quant_method");
    return method && strcmp(method, "fp8") == 0;
}

static bool read_block_size(WeightSource *source, Error *error) {
    const json_t *sizes = json_object_get(json_object_get(source->config, "quantization_config"),
                                          "weight_block_size");
    for (size_t axis = 0; sizes && !json_is_null(sizes) && axis < 2; axis++) {
        source->block[axis] = json_integer_value(json_array_get(sizes, axis));
        if (json_array_size(sizes) != 2 || source->block[axis] < 1 ||
            source->block[axis] > MAX_BLOCK)
            return fail_input(error,
                              "%s: quantization_config.weight_block_size must be two sizes, such "
                              "as [128, 128]",
                              source->files.folder.name);
    }
    return true;
}

// A model's config may name its weights file or index in transformers_weights. A run's base/
// ignores that key and any PEFT adapter, since it has its own weight files, already merged.
static bool open_model(WeightSource *source, const char *name, const Notes *notes, Error *error) {
    if (!archive_open_folder(&source->files, name, notes, error) ||
        !source_find_file(source, MODEL_CONFIG, &source->config_path, error) ||
        (source->config_path && !(source->config = config_json_read(source->config_path, error))) ||
        !read_block_size(source, error))
        return false;
    if (source->step)
        return archive_list(&source->files, NULL, error);
    const char *file = json_get_string(source->config, "transformers_weights");
    if (file && !ends_with(file, ".safetensors") && !ends_with(file, ".safetensors.index.json"))
        return fail_input(
            error,
            "%s: transformers_weights must be a safetensors file or a safetensors index, not %s",
            source->config_path, file);
    return archive_list(&source->files, file, error) &&
           adapter_open(&source->adapter, &source->files, error);
}

// If the tensors do not fit the model, an unsupported quantization is the likeliest cause.
static void name_quantization(const WeightSource *source, Error *error) {
    static const char *const KEYS[] = {"quant_method", "format", "quant_algo", "mode"};
    const json_t *config = json_object_get(source->config, "quantization_config");
    StringList words = {0};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const char *word = json_get_string(config, KEYS[i]);
        if (word)
            string_list_add(&words, word);
    }
    char *kind = words.count ? string_list_join(&words, ", ") : string_copy("no method is named");
    if (json_object_size(config) && !source_has_fp8_config(source))
        error_prefix(error,
                     "%s is quantized (%s), and only blockwise FP8 can be read; use the model's "
                     "BF16 or FP8 weights",
                     source->name, kind);
    free(kind);
    string_list_free(&words);
}

static bool open_base(WeightSource *source, Error *error) {
    char *base = string_format("%s/%s", source->name, BASE_FOLDER),
         *path = string_format("%s/%s", base, BASE_RECORD);
    source->record = json_object_read(path, 128 << 20, error);
    bool ok = source->record ||
              fail_within(error, "a run's `%s` folder must be copied along with its checkpoints",
                          BASE_FOLDER);
    if (json_get_integer(source->record, "version") > BASE_VERSION)
        ok = fail_input(error, "%s has a format that needs a newer Moxie", path);
    ok = ok && open_model(source, base, NULL, error);
    archive_expect_checksums(&source->files, json_object_get(source->record, "checksums"));
    source->files.fingerprints = json_object_get(source->record, "fingerprints"); // version 1 only
    source->copies = json_object_get(source->record, "copies");
    free(path);
    free(base);
    return ok;
}

static bool open_step(WeightSource *source, const char *root, bool is_rank_0, Error *error) {
    source->pin = store_pin(root, source->step, is_rank_0);
    char *folder = store_step_folder(root, source->step);
    json_t *manifest;
    const CheckpointStatus status = checkpoint_read_manifest(folder, &manifest, error);
    source->trained.damaged = status == CHECKPOINT_DAMAGED;
    const json_t *state = json_object_get(manifest, "state");
    const char *recipe = json_get_string(state, "recipe"),
               *fingerprint = json_get_string(state, "data_fingerprint");
    source->best_step = json_get_integer(json_object_get(state, "best"), "step");
    source->data_fingerprint = fingerprint ? strtoull(fingerprint, NULL, 16) : 0;
    const bool ok = status == CHECKPOINT_OK &&
                    (recipe || fail_input(error, "the manifest in %s has no recipe", folder)) &&
                    recipe_parse(&source->recipe, recipe, folder, error) &&
                    checkpoint_open_weights(&source->trained, folder, manifest, error);
    json_decref(manifest);
    free(folder);
    return ok && open_base(source, error);
}

// The steps are listed again on each attempt, since the run may still be training.
static bool choose_step(SourceRequest request, const char *root, const IntegerList *damaged,
                        int64_t *step, Error *error) {
    IntegerList steps;
    const bool listed = store_list(root, &steps, error);
    for (size_t i = 0; i < steps.count; i++) {
        if (!integer_list_has(damaged, steps.items[i]) &&
            (!request.step || steps.items[i] == request.step))
            *step = steps.items[i];
    }
    free(steps.items);
    if (!listed || *step)
        return listed;
    if (request.step)
        return fail_input(error, "%s has no checkpoint of step %lld", root,
                          (long long)request.step);
    return damaged->count ? fail_input(error, "every checkpoint in %s is damaged", root)
                          : fail_input(error, "the run in %s has no checkpoint", request.name);
}

static CheckpointStatus try_open(WeightSource *source, SourceRequest request,
                                 const IntegerList *damaged, Comm *comm, const Notes *notes,
                                 Error *error) {
    *source = (WeightSource){string_copy(request.name), .block = {RELEASED_BLOCK, RELEASED_BLOCK}};
    char *root = string_format("%s/checkpoints", request.name);
    bool ok = comm_all_ok(comm,
                          comm->rank || !folder_is_run(request.name) ||
                              choose_step(request, root, damaged, &source->step, error),
                          error);
    comm_broadcast(comm, 0, &source->step, sizeof source->step);
    if (ok && request.step && !source->step)
        ok = fail_input(error, "%s is not a run folder, so it has no steps", request.name);
    ok = ok && (source->step ? open_step(source, root, comm->rank == 0, error)
                             : open_model(source, request.name, notes, error));
    free(root);
    source->files.progress_counter = source->trained.progress_counter =
        comm->transport ? &comm->transport->health.progress_counter : NULL;
    if (ok && request.check(request.context, source, error))
        return CHECKPOINT_OK;
    if (ok && !source->step && error->kind == ERROR_INPUT)
        name_quantization(source, error);
    const bool is_outage = error->kind == ERROR_RUN && path_is_on_bucket(request.name);
    return source->trained.damaged && !request.step && !is_outage ? CHECKPOINT_DAMAGED
                                                                  : CHECKPOINT_REFUSED;
}

bool source_open(WeightSource *source, SourceRequest request, Comm *comm, const Notes *notes,
                 Error *error) {
    IntegerList damaged = {0};
    CheckpointStatus status;
    while ((status = (CheckpointStatus)comm_sync_error(
                comm, (int)try_open(source, request, &damaged, comm, notes, error), error)) ==
           CHECKPOINT_DAMAGED) {
        note(notes, "skipping the checkpoint of step %lld, which is damaged: %s",
             (long long)source->step, error->message);
        damaged.items = reallocate(damaged.items, damaged.count + 1, sizeof *damaged.items);
        damaged.items[damaged.count++] = source->step;
        source_close(source);
    }
    free(damaged.items);
    return status == CHECKPOINT_OK;
}

void source_close(WeightSource *source) {
    store_unpin(&source->pin);
    adapter_close(&source->adapter);
    archive_close(&source->files);
    archive_close(&source->trained);
    recipe_free(&source->recipe);
    json_decref(source->config);
    json_decref(source->record);
    free(source->config_path);
    free(source->name);
    *source = (WeightSource){0};
}
