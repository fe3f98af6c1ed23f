// The trials that train: to learn, and to be timed.
#include <stdlib.h>

#include "tools/plan/plan.h"
#include "tools/verify/checks.h"
#include "tools/verify/figures.h"
#include "tools/verify/training.h"

enum { LORA_RANK = 8, MAX_SAMPLE_CHAT_BYTES = 128 }; // in bytes, with the markers of ChatML

// The held-out loss of the weights that `settings` start from.
static bool measure_before(WorkFolder *work, const Draft *settings, Error *error) {
    char *out = string_format("%s-before", text_in(work->evidence, "item"));
    Draft frozen = draft_copy(settings);
    settings_freeze(&frozen, work);
    draft_set(&frozen, "checkpoint.every=0");
    bool ok = work_train(work, &frozen, out, "before", error);
    json_t *metrics = json_object_get(work->evidence, "metrics"), *observed = work_observed(work);
    const json_t *line = json_array_get(json_object_get(metrics, "before"), 0);
    json_object_set(observed, "held_out_loss_before", json_object_get(line, "val_loss"));
    json_object_set(observed, "lm_loss_before", json_object_get(line, "lm_loss"));
    json_object_del(metrics, "before"); // the evidence has the recipe of the run that follows
    if (ok && !json_object_get(observed, "held_out_loss_before")) {
        work->failure = FAILURE_BAD_INPUT;
        ok = fail_input(error, "the data is too short to hold any out; give more, or raise "
                               "data.validation");
    }
    draft_free(&frozen);
    free(out);
    return ok;
}

// It frees the settings.
static bool learn(WorkFolder *work, Draft *settings, const char *out, Error *error) {
    const bool ok =
        measure_before(work, settings, error) && work_train(work, settings, out, "run", error);
    draft_free(settings);
    return ok;
}

bool check_pretrain(WorkFolder *work, Error *error) {
    if (!work_require_input(work, IN_TEXT, error))
        return false;
    Draft settings = settings_for_pretraining(work);
    return learn(work, &settings, "pretrain", error);
}

bool check_resume(WorkFolder *work, Error *error) {
    Draft whole = settings_for_pretraining(work), part = draft_copy(&whole);
    draft_set_integer(&part, "train.stop_after", steps_before_resume(work->card));
    const bool ok = work_require_input(work, IN_TEXT, error) &&
                    work_train(work, &whole, "pretrain", "straight", error) &&
                    work_train(work, &part, "resume-run", "stopped", error) &&
                    work_train(work, &whole, "resume-run", "resumed", error);
    draft_free(&part);
    draft_free(&whole);
    return ok;
}

// In multiples of the recipe's length, which its layout divides.
static Draft settings_for_chats(const WorkFolder *work, const char *model) {
    const int64_t length = work->card->recipe.train.seq_len;
    Draft settings = settings_for_learning(work, model, IN_CHATS, fine_tuning_steps(work->card));
    if (!work_has_input(work, IN_CHATS) && length < MAX_SAMPLE_CHAT_BYTES)
        draft_set_integer(&settings, "train.seq_len", round_up(MAX_SAMPLE_CHAT_BYTES, length));
    return settings;
}

bool check_sft(WorkFolder *work, Error *error) {
    const char *model;
    if (!work_require_input(work, IN_CHATS, error) || !work_model(work, &model, error))
        return false;
    Draft settings = settings_for_chats(work, model);
    draft_set(&settings, "checkpoint.every=0");
    return learn(work, &settings, "sft-run", error);
}

// On text, since attention starts anew at each of the conversations that a sequence packs.
bool check_long_context(WorkFolder *work, Error *error) {
    const Recipe *recipe = &work->card->recipe;
    const int64_t length = card_setup(work->card, "long_context");
    const char *model;
    if (!work_require_input(work, IN_TEXT, error) || !work_model(work, &model, error))
        return false;
    Draft settings = settings_for_learning(work, model, IN_TEXT, long_context_steps(work->card));
    draft_set_integer(&settings, "train.seq_len", length);
    // About as many tokens a step, in whole rounds of the pipeline.
    const int64_t dp_size = recipe_data_ranks(recipe),
                  tokens = global_batch_size(&recipe->engine, dp_size) * recipe->train.seq_len;
    draft_set_integer(&settings, "train.global_batch",
                      round_up(ceil_div(tokens, length), dp_size * recipe->parallel.pp));
    draft_set_words(&settings, "train.micro_batch=1 checkpoint.every=0");
    settings_override(&settings, work, "data.isolate_documents=false");
    return learn(work, &settings, "long_context-run", error);
}

bool check_lora(WorkFolder *work, Error *error) {
    const int64_t rank = work->card->recipe.lora.rank;
    const char *model;
    if (!work_require_input(work, IN_CHATS, error) || !work_model(work, &model, error))
        return false;
    Draft settings = settings_for_chats(work, model);
    settings_override(&settings, work,
                      "loss.mtp=0 mtp.depth=null loss.indexer=0 optimizer.name=adamw");
    bool ok = measure_before(work, &settings, error);
    draft_set_integer(&settings, "lora.rank", rank ? rank : LORA_RANK);
    draft_set_integer(&settings, "checkpoint.every", fine_tuning_steps(work->card));
    ok = ok && work_train(work, &settings, "lora-run", "run", error) &&
         export_and_compare(work, model, "lora-run", "--adapters none", error);
    draft_free(&settings);
    return ok;
}

// It stops short of the recipe's last step, in which MXFP8 also measures its numerics.
static bool time_runs(WorkFolder *work, const char *precision, Error *error) {
    const Recipe *recipe = &work->card->recipe;
    Draft settings = settings_begin(work, NULL);
    if (!recipe->data.mock)
        settings_add_data(&settings, work, IN_TEXT);
    if (precision)
        draft_set(&settings, "precision=%s", precision);
    if (recipe->train.steps <= TIMED_STEPS)
        draft_set_integer(&settings, "train.steps", TIMED_STEPS + 1);
    settings_override(&settings, work, "checkpoint.every=0");
    for (size_t i = 0; work->tuning && i < work->tuning->count; i++)
        draft_set(&settings, "%s", work->tuning->items[i]);
    draft_set_integer(&settings, "train.stop_after", TIMED_STEPS);
    bool ok = recipe->data.mock || work_require_input(work, IN_TEXT, error);
    for (long long i = 1; ok && i <= card_setup(work->card, "repeats"); i++) {
        char *run = string_format("run-%lld", i),
             *out = string_format("%s-%lld", text_in(work->evidence, "item"), i);
        ok = work_train(work, &settings, out, run, error);
        free(out);
        free(run);
    }
    draft_free(&settings);
    return ok;
}

bool check_bf16(WorkFolder *work, Error *error) {
    return time_runs(work, "bf16", error);
}

bool check_mxfp8(WorkFolder *work, Error *error) {
    return time_runs(work, "mxfp8", error);
}

bool check_tuning(WorkFolder *work, Error *error) {
    return time_runs(work, NULL, error);
}
