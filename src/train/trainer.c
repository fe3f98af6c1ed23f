#include "train/trainer.h"

#include <math.h>
#include <stdlib.h>

#include "base/bucket.h"
#include "base/host.h"
#include "checkpoint/store.h"
#include "config/differences.h"
#include "model/flops.h"
#include "train/diagnosis.h"
#include "train/numerics.h"
#include "train/roster.h"
#include "train/schedule.h"
#include "train/start.h"

static bool all_ok(Trainer *trainer, bool ok, Error *error) {
    return comm_agree(&trainer->job->comm, ok, error);
}

// As rank 0 sees them.
static bool list_checkpoints(Trainer *trainer, IntegerList *steps, Error *error) {
    Comm *comm = &trainer->job->comm;
    if (!all_ok(trainer, comm->rank || store_list(trainer->folder.checkpoints, steps, error),
                error))
        return false;
    comm_broadcast(comm, 0, &steps->count, sizeof steps->count);
    if (comm->rank)
        steps->items = allocate(steps->count, sizeof *steps->items);
    comm_broadcast(comm, 0, steps->items, (int64_t)(steps->count * sizeof *steps->items));
    return true;
}

// Where checkpoints have only adapters, the rest comes from the run's own base.
static bool prepare_to_resume(Trainer *trainer, Error *error) {
    Engine *engine = &trainer->engine;
    Comm *comm = &trainer->job->comm;
    const char *out = trainer->recipe->out;
    if (!job_allocate_engine(engine, trainer->job, error))
        return false;
    Origin own = {0};
    const bool ok = !saves_only_adapters(trainer->recipe) ||
                    (origin_open(&own, out, engine, comm, NULL, error) &&
                     comm_agree(comm, weights_start(engine, &own, error), error));
    origin_close(&own);
    return ok || fail_within(error, "cannot resume %s", out);
}

static bool start_or_resume(Trainer *trainer, Origin *origin, Error *error) {
    IntegerList steps = {0};
    bool ok = list_checkpoints(trainer, &steps, error);
    if (ok && steps.count)
        ok = run_folder_check_shared(trainer->job, trainer->recipe->out, error) &&
             prepare_to_resume(trainer, error) &&
             snapshot_resume(&trainer->folder, &steps, &trainer->engine, &trainer->progress,
                             trainer->notes, error);
    else if (ok)
        ok = job_start_engine_from(&trainer->engine, trainer->job, trainer->recipe->model_weights,
                                   origin, trainer->notes, error);
    free(steps.items);
    trainer->saver.saved_step = trainer->progress.step;
    trainer->first_step = trainer->progress.step + 1;
    return ok;
}

// Rank 0's part, once all else is well.
static bool take_over_folder(Trainer *trainer, bool existed, Error *error) {
    const Recipe *recipe = trainer->recipe;
    RunFolder *folder = &trainer->folder;
    bool was_overtaken = false;
    if (!run_folder_claim(folder, recipe, trainer->notes, error) ||
        !run_folder_is_ours(folder, error) ||
        (!existed && !path_find(folder->checkpoints, &was_overtaken, error)))
        return false;
    if (was_overtaken)
        return fail_input(error, "another process began a run in %s while this one was starting",
                          recipe->out);
    if (trainer->progress.step == 0 && trainer->folder.had_run)
        note(trainer->notes, "the run in %s has no checkpoint, so it starts again from step 1",
             recipe->out);
    if (trainer->progress.step > recipe->train.steps)
        return true; // there is nothing to do, so the record of the longer run stays as it is
    // A save that was cut short may have left shards of ranks that this job does not have.
    return run_folder_write_recipe(recipe, error) &&
           logbook_open(&trainer->logbook, recipe, folder->on_bucket, folder->lease,
                        trainer->progress.step, trainer->notes, error) &&
           store_prune(folder->checkpoints, 0, folder->lease, error);
}

static bool prepare_to_save(Trainer *trainer, const Origin *origin, Error *error) {
    const Recipe *recipe = trainer->recipe;
    const Tokenizer *tokenizer = trainer->dataset.tokenizer;
    // Random tokens are no reason to give a model the tokenizer of bytes.
    if (tokenizer && recipe->data.mock && tokenizer_is_bytes(tokenizer) &&
        recipe->model.vocab_size != tokenizer_size(tokenizer))
        tokenizer = NULL;
    return run_folder_check_shared(trainer->job, recipe->out, error) &&
           (trainer->progress.step ||
            origin_keep(origin, &trainer->engine, tokenizer, trainer->dataset.chat,
                        &trainer->folder, &trainer->job->comm, trainer->notes, error));
}

// On a broken mount every file would seem to be missing, which is bad input, and gets no restart.
static bool check_storage(const DataSettings *data, Error *error) {
    bool exists, ok = (!data->tokenizer || path_find(data->tokenizer, &exists, error)) &&
                      (!data->cache || path_find(data->cache, &exists, error));
    for (size_t i = 0; ok && i < data->path.count; i++)
        ok = path_find(data->path.items[i], &exists, error);
    return ok;
}

bool trainer_open(Trainer *trainer, Recipe *recipe, Job *job, const Notes *notes, Error *error) {
    *trainer = (Trainer){.recipe = recipe,
                         .notes = notes,
                         .job = job,
                         .folder = run_folder_of(recipe),
                         .caveats = recipe_caveats(recipe)};
    if (!all_ok(trainer, recipe_check_mounted(recipe, error) && check_storage(&recipe->data, error),
                error))
        return false;
    run_folder_adopt_format(recipe);
    run_folder_adopt_batch(job, recipe, notes);
    if (!job_plan_engine(&trainer->engine, recipe, job, true, notes, error) ||
        !all_ok(trainer, dataset_open(&trainer->dataset, recipe, notes, error), error) ||
        !check_same_input(job, "the text at data.path", trainer->dataset.fingerprint, error))
        return false;
    if (recipe->train.profile)
        trainer->profile = profile_open(&trainer->engine.device.backend);
    trainer->progress.data_fingerprint = trainer->dataset.fingerprint;
    trainer->expert_load =
        allocate((size_t)(trainer->engine.model.layer_count * recipe->model.n_routed_experts),
                 sizeof(int64_t));

    // An existing folder is locked before it is read; a new one is made only once all else is well.
    bool existed = false;
    Origin origin = {0};
    const bool ok =
        all_ok(trainer,
               !job_leads(job) ||
                   (path_find(recipe->out, &existed, error) &&
                    (!existed || run_folder_claim(&trainer->folder, recipe, notes, error))),
               error) &&
        saver_open(&trainer->saver, &trainer->engine, job, &trainer->folder, notes, error) &&
        start_or_resume(trainer, &origin, error) &&
        all_ok(trainer, !job_leads(job) || take_over_folder(trainer, existed, error), error) &&
        (!recipe->checkpoint.every || prepare_to_save(trainer, &origin, error));
    origin_close(&origin);
    return ok;
}

// A periodic save that fails does not end the run.
static void note_lost_save(const Trainer *trainer, int64_t step, const Error *error) {
    note(trainer->notes, "going on without a checkpoint of step %lld: %s", (long long)step,
         error->message);
}

static void advance_save(Trainer *trainer, bool waits) {
    Error error;
    if (!saver_advance(&trainer->saver, waits, &error))
        note_lost_save(trainer, trainer->saver.step, &error);
}

void trainer_close(Trainer *trainer) {
    advance_save(trainer, true);
    saver_close(&trainer->saver);
    free(trainer->expert_load);
    string_list_free(&trainer->caveats);
    profile_close(&trainer->profile);
    logbook_close(&trainer->logbook);
    engine_close(&trainer->engine);
    dataset_close(&trainer->dataset);
    run_folder_close(&trainer->folder);
}

// The metrics first, so that no checkpoint is ever ahead of them.
static bool begin_save(Trainer *trainer, bool may_go_on, Error *error) {
    if (!all_ok(trainer,
                !job_leads(trainer->job) || (run_folder_is_ours(&trainer->folder, error) &&
                                             logbook_sync(&trainer->logbook, error)),
                error))
        return false;
    saver_begin(&trainer->saver, &trainer->progress, may_go_on);
    return true;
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
    Comm *comm = &trainer->job->comm;
    const double start = monotonic_seconds();
    StepMetrics m = {.step = ++progress->step, .caveats = &trainer->caveats};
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
    m.model_tflops_per_device =
        model_flops_per_token(recipe, stage) * m.tokens_per_s / 1e12 / comm->size;
    m.tokens = progress->sequences * recipe->train.seq_len;
    m.skipped_steps = progress->skipped_steps;
    trainer->bytes_sent = result.bytes_sent;
    double most[] = {(double)engine->device.arena.peak.bytes, (double)result.bytes_sent};
    comm_combine(comm, comm_world(comm), COMBINE_MAX, most, COUNT_OF(most));
    m.peak_bytes = (int64_t)most[0];
    m.bytes_sent = (int64_t)most[1];
    return m;
}

// Goes on with a note, unless skipping has become the rule.
static bool handle_skip(Trainer *trainer, const StepMetrics *m, Error *error) {
    const TrainSettings *train = &trainer->recipe->train;
    char *cause = diagnose_skip(&trainer->engine, &m->losses);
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
        numerics_join(&trainer->engine.model.params, &trainer->job->comm);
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
    const bool recorded = all_ok(
        trainer, dataset_check_reads(dataset, error) && run_folder_is_ours(&trainer->folder, error),
        error);
    if (recorded && job_leads(trainer->job))
        logbook_add(&trainer->logbook, m);
    free(m->numerics);
    m->numerics = NULL;
    if (recorded && !goes_on) // its last steps show why
        logbook_finish(&trainer->logbook, &(Error){0});
    if (!recorded || !goes_on)
        return false;

    // Weights that give NaN must not push the last good checkpoints out.
    if (is_due(m->step, recipe->checkpoint.every) && !m->skipped &&
        m->step < recipe_last_step(recipe)) {
        advance_save(trainer, true);
        if (!begin_save(trainer, true, error))
            note_lost_save(trainer, m->step, error);
    }
    advance_save(trainer, false);
    return true;
}

bool trainer_save(Trainer *trainer, Error *error) {
    advance_save(trainer, true);
    return !trainer->recipe->checkpoint.every ||
           trainer->saver.saved_step == trainer->progress.step ||
           (begin_save(trainer, false, error) && saver_advance(&trainer->saver, true, error));
}

bool trainer_finish(Trainer *trainer, Error *error) {
    const int64_t step = trainer->progress.step;
    if (!trainer_save(trainer, error) ||
        !all_ok(trainer, logbook_finish(&trainer->logbook, error), error))
        return false;
    return step < trainer->first_step ||
           (all_ok(trainer, run_folder_is_ours(&trainer->folder, error), error) &&
            roster_write(trainer->job, &trainer->saver,
                         (Stretch){trainer->first_step, step + 1 - trainer->first_step},
                         trainer->bytes_sent, error));
}
