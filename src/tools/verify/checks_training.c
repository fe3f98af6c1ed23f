// The trials that train: to learn, and to be timed.
#include <stdlib.h>

#include "tools/plan/plan.h"
#include "tools/verify/checks.h"
#include "tools/verify/figures.h"
#include "tools/verify/training.h"

enum { LORA_RANK = 8, LONGEST_SAMPLE_CHAT = 128 }; // in bytes, with the markers of ChatML

// The held-out loss of the weights that `settings` start from.
static bool measure_before(WorkFolder *bench, const Draft *settings, Error *error) {
    char *out = string_format("%s-before", text_in(bench->evidence, "item"));
    Draft still = draft_copy(settings);
    settings_stand_still(&still, bench);
    draft_set(&still, "checkpoint.every=0");
    bool ok = bench_train(bench, &still, out, "before", error);
    json_t *metrics = json_object_get(bench->evidence, "metrics"),
           *observed = bench_observed(bench);
    const json_t *line = json_array_get(json_object_get(metrics, "before"), 0);
    json_object_set(observed, "held_out_loss_before", json_object_get(line, "val_loss"));
    json_object_set(observed, "lm_loss_before", json_object_get(line, "lm_loss"));
    json_object_del(metrics, "before"); // the evidence has the recipe of the run that follows
    if (ok && !json_object_get(observed, "held_out_loss_before")) {
        bench->setback = SETBACK_REFUSED;
        ok = fail_input(error, "the data is too short to hold any out; give more, or raise "
                               "data.validation");
    }
    draft_free(&still);
    free(out);
    return ok;
}

// It frees the settings.
static bool learn(WorkFolder *bench, Draft *settings, const char *out, Error *error) {
    const bool ok =
        measure_before(bench, settings, error) && bench_train(bench, settings, out, "run", error);
    draft_free(settings);
    return ok;
}

bool try_pretrain(WorkFolder *bench, Error *error) {
    if (!bench_needs(bench, IN_TEXT, error))
        return false;
    Draft settings = settings_to_pretrain(bench);
    return learn(bench, &settings, "pretrain", error);
}

bool try_resume(WorkFolder *bench, Error *error) {
    Draft whole = settings_to_pretrain(bench), part = draft_copy(&whole);
    draft_set_integer(&part, "train.stop_after", steps_to_stop(bench->card));
    const bool ok = bench_needs(bench, IN_TEXT, error) &&
                    bench_train(bench, &whole, "pretrain", "straight", error) &&
                    bench_train(bench, &part, "resume-run", "stopped", error) &&
                    bench_train(bench, &whole, "resume-run", "resumed", error);
    draft_free(&part);
    draft_free(&whole);
    return ok;
}

// In multiples of the recipe's length, which its layout divides.
static Draft settings_for_chats(const WorkFolder *bench, const char *model) {
    const int64_t length = bench->card->recipe.train.seq_len;
    Draft settings = settings_to_learn(bench, model, IN_CHATS, steps_of_tuning(bench->card));
    if (!bench_has(bench, IN_CHATS) && length < LONGEST_SAMPLE_CHAT)
        draft_set_integer(&settings, "train.seq_len", round_up(LONGEST_SAMPLE_CHAT, length));
    return settings;
}

bool try_sft(WorkFolder *bench, Error *error) {
    const char *model;
    if (!bench_needs(bench, IN_CHATS, error) || !bench_model(bench, &model, error))
        return false;
    Draft settings = settings_for_chats(bench, model);
    draft_set(&settings, "checkpoint.every=0");
    return learn(bench, &settings, "sft-run", error);
}

// On text, since attention starts anew at each of the conversations that a sequence packs.
bool try_long_context(WorkFolder *bench, Error *error) {
    const Recipe *recipe = &bench->card->recipe;
    const int64_t length = card_setup(bench->card, "long_context");
    const char *model;
    if (!bench_needs(bench, IN_TEXT, error) || !bench_model(bench, &model, error))
        return false;
    Draft settings = settings_to_learn(bench, model, IN_TEXT, steps_of_long_context(bench->card));
    draft_set_integer(&settings, "train.seq_len", length);
    // About as many tokens a step, in whole rounds of the pipeline.
    const int64_t data_ranks = recipe_data_ranks(recipe),
                  tokens = global_batch_size(&recipe->engine, data_ranks) * recipe->train.seq_len;
    draft_set_integer(&settings, "train.global_batch",
                      round_up(ceil_div(tokens, length), data_ranks * recipe->parallel.pp));
    draft_set_words(&settings, "train.micro_batch=1 checkpoint.every=0");
    settings_want(&settings, bench, "data.isolate_documents=false");
    return learn(bench, &settings, "long_context-run", error);
}

bool try_lora(WorkFolder *bench, Error *error) {
    const int64_t rank = bench->card->recipe.lora.rank;
    const char *model;
    if (!bench_needs(bench, IN_CHATS, error) || !bench_model(bench, &model, error))
        return false;
    Draft settings = settings_for_chats(bench, model);
    settings_want(&settings, bench,
                  "loss.mtp=0 mtp.depth=null loss.indexer=0 optimizer.name=adamw");
    bool ok = measure_before(bench, &settings, error);
    draft_set_integer(&settings, "lora.rank", rank ? rank : LORA_RANK);
    draft_set_integer(&settings, "checkpoint.every", steps_of_tuning(bench->card));
    ok = ok && bench_train(bench, &settings, "lora-run", "run", error) &&
         try_export(bench, model, "lora-run", "--adapters none", error);
    draft_free(&settings);
    return ok;
}

// It stops short of the recipe's last step, in which MXFP8 also measures its numerics.
static bool time_runs(WorkFolder *bench, const char *precision, Error *error) {
    const Recipe *recipe = &bench->card->recipe;
    Draft settings = settings_begin(bench, NULL);
    if (!recipe->data.mock)
        settings_add_data(&settings, bench, IN_TEXT);
    if (precision)
        draft_set(&settings, "precision=%s", precision);
    if (recipe->train.steps <= TIMED_STEPS)
        draft_set_integer(&settings, "train.steps", TIMED_STEPS + 1);
    settings_want(&settings, bench, "checkpoint.every=0");
    for (size_t i = 0; bench->tuning && i < bench->tuning->count; i++)
        draft_set(&settings, "%s", bench->tuning->items[i]);
    draft_set_integer(&settings, "train.stop_after", TIMED_STEPS);
    bool ok = recipe->data.mock || bench_needs(bench, IN_TEXT, error);
    for (long long i = 1; ok && i <= card_setup(bench->card, "repeats"); i++) {
        char *run = string_format("run-%lld", i),
             *out = string_format("%s-%lld", text_in(bench->evidence, "item"), i);
        ok = bench_train(bench, &settings, out, run, error);
        free(out);
        free(run);
    }
    draft_free(&settings);
    return ok;
}

bool try_bf16(WorkFolder *bench, Error *error) {
    return time_runs(bench, "bf16", error);
}

bool try_mxfp8(WorkFolder *bench, Error *error) {
    return time_runs(bench, "mxfp8", error);
}

bool try_tuning(WorkFolder *bench, Error *error) {
    return time_runs(bench, NULL, error);
}
