#include "run/train/probe.h"

#include <stdlib.h>

#include "io/data/batch_file.h"
#include "run/checkpoint/checkpoint.h"
#include "run/train/probe_file.h"
#include "run/train/start.h"

typedef struct {
    Engine engine;
    ProbeFile file;
    size_t logits; // its number in the file; the gradients come before it, and the losses after
} Probe;

static void add_logits(void *context, Tensor logits, int64_t first_token, int64_t first_id) {
    Probe *probe = context;
    probe_file_add(&probe->file, probe->logits, first_token, first_id, &probe->engine.device,
                   logits);
}

// Declares them all, or adds this rank's rows of them.
static void list_gradients(Probe *probe, bool declares) {
    const ParamTable *params = &probe->engine.model.params;
    size_t number = 0;
    for (size_t i = 0; i < params->count; i++) {
        const Param *param = params->items[i];
        const bool learns =
            !param->spec.frozen &&
            group_learns(param->spec.group, dsa_phase_at(probe->engine.settings, 1));
        for (int64_t j = 0; learns && j < param_slice_count(param); j++, number++) {
            const Slice s = param_slice(param, j, param_own_grad(param), "grad.");
            if (declares)
                safetensors_declare(&probe->file.writer, s.name, DTYPE_F32, slice_global_shape(&s));
            else if (s.tensor.rows)
                probe_file_add(&probe->file, number, s.offset[0], s.offset[1],
                               &probe->engine.device, s.tensor);
        }
    }
}

static void add_losses(Probe *probe, const Losses *losses) {
    ProbeFile *file = &probe->file;
    for (int i = 0; file->ok && i < LOSS_COUNT; i++) {
        const float value = (float)named_loss(losses, i).value;
        file->ok = safetensors_write(&file->writer, probe->logits + 1 + (size_t)i, 0, 1, &value,
                                     &file->error);
    }
}

static bool run_and_write(Probe *probe, const Batch *batch, const char *path, double *loss,
                          Error *error) {
    SafetensorsWriter *writer = &probe->file.writer;
    Engine *engine = &probe->engine;
    list_gradients(probe, true);
    probe->logits = safetensors_declare(
        writer, "logits", DTYPE_F32,
        (Shape){3, {batch->sequences, batch->seq_len, engine->settings->model.vocab_size}});
    for (int i = 0; i < LOSS_COUNT; i++)
        safetensors_declare(writer, named_loss(&(Losses){0}, i).name, DTYPE_F32, (Shape){0});
    if (!probe_file_begin(&probe->file, path, error))
        return false;

    const Losses losses = engine_run(engine, &(GlobalBatch){.source = batch_source(batch),
                                                            .count = batch->sequences,
                                                            .step = 1,
                                                            .learns = true,
                                                            .sink = {add_logits, probe}});
    *loss = losses.total;
    if (engine->comm.rank == 0)
        add_losses(probe, &losses);
    list_gradients(probe, false);
    return probe_file_commit(&probe->file, error);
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

static void note_checkpoints(const Recipe *recipe, const Notes *notes) {
    if (folder_has(recipe->out, "checkpoints"))
        note(notes, "this probes the initial weights, not the checkpoints in %s", recipe->out);
}

bool probe_run(Recipe *recipe, Job *job, const char *batch_path, const char *out_path, double *loss,
               const Notes *notes, Error *error) {
    recipe_leave_out_default_losses(recipe);
    Probe probe = {.file.comm = &job->comm};
    Batch batch = {0};
    note_checkpoints(recipe, notes);
    const bool ready =
        batch_file_read(&batch, batch_path, recipe->model.vocab_size, notes, error) &&
        adopt_shape(recipe, &batch, notes, error);
    const bool ok = comm_all_ok(&job->comm, ready, error) &&
                    job_plan_engine(&probe.engine, recipe, job, false, notes, error) &&
                    check_same_input(job, "the batch file", batch_fingerprint(&batch), error) &&
                    job_start_engine(&probe.engine, job, notes, error) &&
                    run_and_write(&probe, &batch, out_path, loss, error);
    probe_file_close(&probe.file);
    engine_close(&probe.engine);
    batch_free(&batch);
    return ok;
}
