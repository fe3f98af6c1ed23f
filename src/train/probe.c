#include "train/probe.h"

#include <stdlib.h>

#include "checkpoint/transfer.h"
#include "data/batch_file.h"
#include "train/start.h"

typedef struct {
    Engine engine;
    SafetensorsWriter writer;
    size_t logits; // its number in the file
    bool ok;
    Error *error;
} Probe;

static void write_logits(void *context, Tensor logits, int64_t first_token) {
    Probe *probe = context;
    probe->ok =
        probe->ok && transfer_to_file(&probe->writer, probe->logits, first_token * logits.cols,
                                      &probe->engine.device, logits, NULL, probe->error);
}

static SliceList gradients(const ParamTable *params, Stage stage) {
    SliceList slices = {0};
    for (size_t i = 0; i < params->count; i++) {
        const ParamSpec *spec = &params->items[i]->spec;
        if (!spec->frozen && group_learns(spec->group, stage))
            slices_add_param(&slices, params->items[i], params->items[i]->grad, "grad.");
    }
    return slices;
}

static bool write_losses(Probe *probe, size_t first, const Losses *losses) {
    for (int i = 0; i < LOSS_COUNT; i++) {
        const float value = (float)named_loss(losses, i).value;
        if (!safetensors_write(&probe->writer, first + (size_t)i, 0, 1, &value, probe->error))
            return false;
    }
    return true;
}

static void run_and_write(Probe *probe, const Batch *batch, const char *path, double *loss) {
    SafetensorsWriter *writer = &probe->writer;
    Engine *engine = &probe->engine;
    SliceList grads = gradients(&engine->model.params, recipe_stage(engine->recipe, 1));
    for (size_t i = 0; i < grads.count; i++)
        safetensors_declare(
            writer, grads.items[i].name, DTYPE_F32,
            shape_of_rank(grads.items[i].rank, grads.items[i].shape[0], grads.items[i].shape[1]));
    probe->logits = safetensors_declare(
        writer, "logits", DTYPE_F32,
        (Shape){3, {batch->sequences, batch->seq_len, engine->recipe->model.vocab_size}});
    for (int i = 0; i < LOSS_COUNT; i++)
        safetensors_declare(writer, named_loss(&(Losses){0}, i).name, DTYPE_F32, (Shape){0});

    probe->ok = safetensors_begin(writer, path, probe->error);
    if (probe->ok) {
        const Losses losses = engine_run(engine, &(GlobalBatch){.source = batch_source(batch),
                                                                .count = batch->sequences,
                                                                .step = 1,
                                                                .learns = true,
                                                                .sink = {write_logits, probe}});
        *loss = losses.total;
        probe->ok = probe->ok && write_losses(probe, probe->logits + 1, &losses);
    }
    for (size_t i = 0; probe->ok && i < grads.count; i++)
        probe->ok = transfer_to_file(writer, i, 0, &engine->device, grads.items[i].tensor, NULL,
                                     probe->error);
    probe->ok = probe->ok && safetensors_commit(writer, probe->error);
    slices_free(&grads);
}

static bool adopt_shape(Recipe *recipe, const Batch *batch, const Notes *notes, Error *error) {
    TrainSettings *train = &recipe->train;
    if (train->global_batch &&
        (train->global_batch != batch->sequences || train->seq_len != batch->seq_len))
        note(notes,
             "the batch file's %lld sequences of %lld tokens replace train.global_batch and "
             "train.seq_len",
             (long long)batch->sequences, (long long)batch->seq_len);
    if (train->profile)
        note(notes, "train.profile has no effect on probe; use moxie train");
    train->steps = 1;
    train->seq_len = batch->seq_len;
    train->global_batch = batch->sequences;
    train->micro_batch = max_i64(train->micro_batch, 1);
    if (batch->sequences % train->micro_batch)
        return fail_input(error,
                          "train.micro_batch (%lld) must divide the batch file's %lld sequences",
                          (long long)train->micro_batch, (long long)batch->sequences);
    return true;
}

// Any file in the model's folder may be part of it, unless an earlier probe wrote it.
static bool is_model_file(const char *path, const char *weights) {
    const size_t length = weights ? strlen(weights) : 0;
    if (!weights || strncmp(path, weights, length) != 0 || path[length] != '/' ||
        !path_exists(path))
        return false;
    SafetensorsReader reader;

    Error unused;
    const bool is_probe =
        safetensors_open(&reader, path, &unused) && safetensors_has(&reader, "logits");
    safetensors_close(&reader);
    return !is_probe;
}

static bool check_paths(const Recipe *recipe, const char *batch_path, const char *out_path,
                        const Notes *notes, Error *error) {
    char *in = path_absolute(batch_path), *out = path_absolute(out_path);
    char *checkpoints = string_format("%s/checkpoints", recipe->out);
    const bool ok = (strcmp(in, out) != 0 && !is_model_file(out, recipe->model_weights)) ||
                    fail_input(error, "--out would overwrite the input %s", out_path);
    if (path_exists(checkpoints))
        note(notes, "this probes the initial weights, not the checkpoints in %s", recipe->out);
    free(checkpoints);

    free(out);
    free(in);
    return ok;
}

bool probe_run(Recipe *recipe, const char *batch_path, const char *out_path, double *loss,
               const Notes *notes, Error *error) {
    Probe probe = {.error = error};
    Batch batch = {0};
    if (check_paths(recipe, batch_path, out_path, notes, error) &&
        batch_file_read(&batch, batch_path, recipe->model.vocab_size, notes, error) &&
        adopt_shape(recipe, &batch, notes, error) &&
        plan_engine(&probe.engine, recipe, false, notes, error) &&
        start_engine(&probe.engine, notes, error))
        run_and_write(&probe, &batch, out_path, loss);
    safetensors_writer_close(&probe.writer);
    engine_close(&probe.engine);
    batch_free(&batch);
    return probe.ok;
}
