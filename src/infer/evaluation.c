#include "infer/evaluation.h"

#include "base/host.h"
#include "data/dataset.h"
#include "train/start.h"

enum { MICRO_BATCHES_A_STAGE = 16, SECONDS_BETWEEN_NOTES = 30 };

static bool open_data(Dataset *dataset, const Recipe *recipe, bool held_out, const Notes *notes,
                      Error *error) {
    if (recipe->data.mock || !recipe->data.path.count)
        return fail_input(error, "there is nothing to evaluate on: set data.path=FILE%s",
                          recipe->data.mock && !held_out ? " and data.mock=false" : "");
    return (held_out ? dataset_open : dataset_open_whole)(dataset, recipe, notes, error) &&
           (dataset->validation_sequences > 0 ||
            fail_input(error, "the run held no data out, so set data.path=FILE"));
}

static Evaluation run_all(Engine *engine, const Dataset *dataset, const Notes *notes) {
    const int64_t all = dataset->validation_sequences;
    const int64_t each = MICRO_BATCHES_A_STAGE * engine->recipe->train.micro_batch *
                         engine->layout.data.size * engine->layout.pipeline.size;
    Evaluation total = {.sequences = all};
    double last_note = monotonic_seconds();
    for (int64_t first = 0; first < all; first += each) {
        if (monotonic_seconds() - last_note > SECONDS_BETWEEN_NOTES) {
            note(notes, "evaluated %lld of %lld sequences", (long long)first, (long long)all);
            last_note = monotonic_seconds();
        }
        const Losses losses =
            engine_run(engine, &(GlobalBatch){.source = dataset_validation(dataset),
                                              .first = first,
                                              .count = min_i64(each, all - first),
                                              .step = 1});
        total.loss += losses.lm * (double)losses.targets;
        total.tokens += losses.targets;
    }
    total.loss = per(total.loss, total.tokens);
    return total;
}

bool evaluate(Evaluation *result, Recipe *recipe, bool held_out, Job *job, const Notes *notes,
              Error *error) {
    Engine engine = {0};
    Dataset dataset = {0};
    bool ok = plan_engine(&engine, recipe, job, false, notes, error) &&
              comm_agree(&job->comm, open_data(&dataset, recipe, held_out, notes, error), error) &&
              check_same_input(job, "the data at data.path", dataset.fingerprint, error) &&
              start_engine(&engine, job, notes, error);
    if (ok)
        *result = run_all(&engine, &dataset, notes);
    ok = ok && comm_agree(&job->comm, dataset_check_reads(&dataset, error), error);
    dataset_close(&dataset);
    engine_close(&engine);
    return ok && (result->tokens > 0 || fail_input(error, "data.path has no token to predict"));
}
