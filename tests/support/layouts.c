#include "support/layouts.h"

#include "run/recipe/load.h"
#include "run/train/probe.h"
#include "run/train/trainer.h"
#include "support/choices.h"
#include "support/ranks.h"
#include "support/rig.h"

void write_packed_batch(const char *path, int64_t sequences, int64_t seq_len, uint64_t seed) {
    enum { IDS, LABELS, POSITIONS, MASK, FIELDS };
    int32_t *fields[FIELDS];
    for (int i = 0; i < FIELDS; i++)
        fields[i] = keep(allocate((size_t)(sequences * seq_len), sizeof(int32_t)));
    uint64_t counter = seed << 32;
    for (int64_t t = 0; t < sequences * seq_len; t++) {
        const int64_t row = t / seq_len, place = t % seq_len;
        const bool begins = place == 0 || (row % 4 && draw(&counter, 0, 4 * (row % 4) + 2) == 0);
        fields[IDS][t] = (int32_t)draw(&counter, 0, 130);
        fields[LABELS][t] = draw(&counter, 0, 5) < row % 7 ? -100 : fields[IDS][t];
        fields[POSITIONS][t] = begins ? 0 : fields[POSITIONS][t - 1] + 1;
        fields[MASK][t] = row % 3 != 2 || place < seq_len * 3 / 5;
    }
    write_tensors(path, DTYPE_I32, (Shape){2, {sequences, seq_len}}, FIELDS,
                  (const char *[]){"input_ids", "labels", "position_ids", "attention_mask"},
                  (const void **)fields);
}

static void probe(Job *job, void *settings) {
    Recipe recipe;
    Error error;
    CHECK(load_settings(&recipe, NULL, settings, NULL, &error) &&
              probe_run(&recipe, job, "batch.st", "probe.st", &(double){0}, NULL, &error),
          "%s: %s", (char *)settings, error.message);
    recipe_free(&recipe);
}

Arrays probe_on(int ranks, const char *settings) {
    run_ranks(ranks, probe, (void *)settings);
    return arrays_read("probe.st");
}

typedef struct {
    const char *recipe, *settings;
} TrainRequest;

static void train(Job *job, void *context) {
    const char *name = ((TrainRequest *)context)->recipe,
               *settings = ((TrainRequest *)context)->settings;
    Recipe recipe;
    Trainer *trainer = allocate(1, sizeof *trainer);
    Error error;
    const StringList words = with_seed_and_kernels(name, settings);
    bool ok = recipe_load_to_resume(&recipe, name, &words, job->comm.size, NULL, &error) &&
              trainer_open(trainer, &recipe, job, NULL, &error);
    while (ok && trainer->progress.step < recipe_last_step(&recipe))
        ok = trainer_step(trainer, &(StepMetrics){0}, &error);
    CHECK(ok && trainer_finish(trainer, &error), "%s: %s", settings, error.message);
    trainer_close(trainer);
    free(trainer);
    recipe_free(&recipe);
}

void train_recipe_on(int ranks, const char *recipe, const char *settings, const char *out) {
    run_ranks(ranks, train, &(TrainRequest){recipe, text_of("%s out=%s", settings, out)});
}

void train_on(int ranks, const char *settings, const char *out) {
    train_recipe_on(ranks, NULL, settings, out);
}

Arrays reference_probe(const char *settings) {
    record_choices(FP32_DRIFT);
    const Arrays arrays = probe_on(1, settings);
    replay_choices();
    return arrays;
}

void reference_run(const char *settings, const char *out) {
    record_choices(FP32_DRIFT);
    train_on(1, settings, out);
    replay_choices();
}

double assert_probes_agree(Arrays values, Arrays expected, double tolerance, const char *settings) {
    double worst = 0;
    assert_int_equal(values.count, expected.count);
    for (size_t i = 0; i < expected.count; i++) {
        const double error =
            relative_error(array_named(values, expected.items[i].name), expected.items[i]);
        CHECK(error <= tolerance, "%s is off by %g with %s", expected.items[i].name, error,
              settings);
        worst = fmax(worst, error);
    }
    return worst;
}

void assert_curves_agree(const char *out, const char *expected, const char *field,
                         double tolerance) {
    const Series got = read_metric(out, field), wanted = read_metric(expected, field);
    assert_int_equal(got.count, wanted.count);
    CHECK(isfinite(wanted.values[wanted.count - 1]), "%s has no final %s", expected, field);
    for (int64_t i = 0; i < got.count; i++)
        CHECK(isnan(wanted.values[i])
                  ? isnan(got.values[i])
                  : fabs(got.values[i] - wanted.values[i]) <= tolerance * fabs(wanted.values[i]),
              "%s of step %lld in %s is %.9g, not %.9g", field, (long long)i + 1, out,
              got.values[i], wanted.values[i]);
}
