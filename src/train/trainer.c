#include "train/trainer.h"

#include <math.h>
#include <stdlib.h>

#include "base/host.h"
#include "checkpoint/store.h"
#include "model/flops.h"
#include "train/numerics.h"
#include "train/schedule.h"
#include "train/start.h"

static bool start_or_resume(Trainer *trainer, Error *error) {
    IntegerList steps;
    bool ok = store_list(trainer->folder.checkpoints, &steps, error);
    if (ok && steps.count)
        ok = engine_allocate(&trainer->engine, error) &&
             snapshot_resume(trainer->folder.checkpoints, &steps, &trainer->engine,
                             &trainer->progress, trainer->notes, error);
    else if (ok)
        ok = start_engine(&trainer->engine, trainer->notes, error);
    free(steps.items);
    trainer->saved_step = trainer->progress.step;
    return ok;
}

bool trainer_open(Trainer *trainer, Recipe *recipe, const Notes *notes, Error *error) {
    *trainer = (Trainer){.recipe = recipe, .notes = notes, .folder = run_folder_at(recipe->out)};
    if (!plan_engine(&trainer->engine, recipe, true, notes, error) ||
        !dataset_open(&trainer->dataset, recipe, notes, error))
        return false;
    if (recipe->train.profile)
        trainer->profile = profile_open(&trainer->engine.device.backend);
    trainer->progress.data_fingerprint = trainer->dataset.fingerprint;
    trainer->expert_load =
        allocate((size_t)(trainer->engine.model.layer_count * recipe->model.n_routed_experts),
                 sizeof(int64_t));

    // An existing folder is locked before it is read; a new one is made only once all else is well.
    const bool existed = path_exists(recipe->out);
    if ((existed && !run_folder_claim(&trainer->folder, recipe, error)) ||
        !start_or_resume(trainer, error) || !run_folder_claim(&trainer->folder, recipe, error))
        return false;
    if (!existed && path_exists(trainer->folder.checkpoints))
        return fail_input(error, "another process began a run in %s while this one was starting",
                          recipe->out);
    if (trainer->progress.step == 0 && trainer->folder.had_run)
        note(notes, "the run in %s has no checkpoint, so it starts again from step 1", recipe->out);
    if (trainer->progress.step > recipe->train.steps)
        return true; // there is nothing to do, so the record of the longer run stays as it is
    return run_folder_write_recipe(recipe, error) &&
           metrics_open(&trainer->metrics, recipe->out, trainer->progress.step, error);
}

void trainer_close(Trainer *trainer) {
    free(trainer->expert_load);
    profile_close(&trainer->profile);
    metrics_close(&trainer->metrics);
    engine_close(&trainer->engine);
    dataset_close(&trainer->dataset);
    run_folder_close(&trainer->folder);
}

int64_t trainer_last_step(const Trainer *trainer) {
    const TrainSettings *train = &trainer->recipe->train;
    return train->stop_after ? min_i64(train->stop_after, train->steps) : train->steps;
}

static bool is_due(int64_t step, int64_t every) {
    return every > 0 && step % every == 0;
}

static bool reports_numerics(const Recipe *recipe, int64_t step) {
    return recipe->precision == PRECISION_MXFP8 &&
           (step == recipe->train.steps || is_due(step, recipe->mxfp8.report_every));
}

static StepMetrics optimise(Trainer *trainer) {
    const Recipe *recipe = trainer->recipe;
    Progress *progress = &trainer->progress;
    Engine *engine = &trainer->engine;
    const double start = monotonic_seconds();
    StepMetrics m = {.step = ++progress->step};
    const Stage stage = recipe_stage(recipe, m.step);
    m.lr = recipe_learning_rate(recipe, m.step);
    const GlobalBatch batch = {.source = dataset_training(&trainer->dataset),
                               .first = progress->sequences,
                               .count = recipe->train.global_batch,
                               .step = m.step,
                               .measures = reports_numerics(recipe, m.step)};
    // A step that reports on MXFP8 does more than the usual one.
    const bool profiled = recipe->train.profile && !(batch.measures && trainer->profile.warm);
    if (profiled)
        profile_start_step(&trainer->profile, &engine->device);
    const StepResult result = engine_step(engine, batch, m.lr);
    if (profiled)
        profile_end_step(&trainer->profile, &engine->device, start, m.step);
    m.losses = result.losses;
    m.grad_norm = result.grad_norm;
    m.skipped = result.skipped;
    m.step_time_s = monotonic_seconds() - start;

    progress->sequences += recipe->train.global_batch;
    progress->skipped_steps += m.skipped;
    progress->skipped_in_a_row = m.skipped ? progress->skipped_in_a_row + 1 : 0;
    m.tokens_per_s = (double)(recipe->train.global_batch * recipe->train.seq_len) / m.step_time_s;
    m.model_tflops_per_device = model_flops_per_token(recipe, stage) * m.tokens_per_s / 1e12;
    m.tokens = progress->sequences * recipe->train.seq_len;
    m.skipped_steps = progress->skipped_steps;
    m.peak_bytes = engine->device.arena.peak.bytes;
    return m;
}

// Goes on with a note, unless skipping has become the rule.
static bool handle_skip(Trainer *trainer, const StepMetrics *m, Error *error) {
    const TrainSettings *train = &trainer->recipe->train;
    char *cause = engine_explain_skip(&trainer->engine, &m->losses);
    const int64_t in_a_row = trainer->progress.skipped_in_a_row;
    // A run that ends before it reaches the limit has failed all the same.
    const bool stop =
        in_a_row >= (m->step == train->steps ? min_i64(min_i64(2, train->steps), train->max_skipped)
                                             : train->max_skipped);
    if (stop)
        error_set(error, ERROR_RUN,
                  "stopping at step %lld after %lld non-finite steps in a row: %s; check the "
                  "weights, or start a new `out` with a lower optimizer.lr",
                  (long long)m->step, (long long)in_a_row, cause);
    else
        note(trainer->notes, "skipped the non-finite step %lld: %s", (long long)m->step, cause);
    free(cause);
    return !stop;
}

bool trainer_step(Trainer *trainer, StepMetrics *m, Error *error) {
    const Recipe *recipe = trainer->recipe;
    const Dataset *dataset = &trainer->dataset;
    *m = optimise(trainer);
    // Loads are counted in the backward pass, which the indexer's warm-up does without.
    if (is_due(m->step, recipe->log.expert_load_every) &&
        recipe_stage(recipe, m->step) != STAGE_INDEXER_WARMUP) {
        m->moe_layers = model_expert_loads(&trainer->engine.model, trainer->expert_load);
        m->experts = recipe->model.n_routed_experts;
        m->expert_load = trainer->expert_load;
    }
    if (reports_numerics(recipe, m->step)) {
        m->numerics = numerics_json(&trainer->engine.model.params);
        if (m->step == recipe->train.steps)
            numerics_note_worst(&trainer->engine.model.params, trainer->notes);
    }
    const bool goes_on = !m->skipped || handle_skip(trainer, m, error);

    m->validated = goes_on && dataset->validation_sequences > 0 &&
                   (m->step == recipe->train.steps || is_due(m->step, recipe->eval.every));
    if (m->validated)
        m->val_loss =
            engine_run(&trainer->engine, &(GlobalBatch){.source = dataset_validation(dataset),
                                                        .count = dataset->validation_sequences,
                                                        .step = m->step})
                .lm;
    const bool recorded = metrics_append(&trainer->metrics, m, error);
    free(m->numerics);
    m->numerics = NULL;
    if (!recorded || !goes_on)
        return false;

    // Weights that give NaN must not push the last good checkpoints out.
    if (is_due(m->step, recipe->checkpoint.every) && !m->skipped &&
        m->step < trainer_last_step(trainer) && !trainer_save(trainer, error))
        note(trainer->notes, "going on without a checkpoint of step %lld: %s", (long long)m->step,
             error->message);
    return true;
}

bool trainer_save(Trainer *trainer, Error *error) {
    if (trainer->recipe->checkpoint.every == 0 || trainer->saved_step == trainer->progress.step)
        return true;
    // The metrics first, so that no checkpoint is ever ahead of them.
    if (!metrics_sync(&trainer->metrics, error) ||
        !snapshot_save(trainer->folder.checkpoints, &trainer->engine, &trainer->progress, error))
        return false;
    trainer->saved_step = trainer->progress.step;
    return true;
}
