// The checks that train a model: to test its export, to test that it learns, and to time it.
#include <stdlib.h>
#include <string.h>

#include "config/differences.h"
#include "config/stored_run.h"
#include "run/checkpoint/archive.h"
#include "run/hf/tensor_names.h"
#include "run/hf/weight.h"
#include "tools/verify/checks.h"
#include "tools/verify/figures.h"

// Sets `*same` if the tensor is bit-identical in both archives. Fails only on a read error.
static bool compare_tensor(Archive *a, Archive *b, const char *name, bool *same, Error *error) {
    *same = false;
    if (!archive_has(b, name))
        return true;
    ArchiveTensor *x = archive_find(a, name, error), *y = x ? archive_find(b, name, error) : NULL;
    if (!y)
        return false;
    *same = x->dtype == y->dtype && shape_equal(x->shape, y->shape);
    const Region whole = region_of_shape(x->shape);
    const int64_t row_bytes = whole.cols.count * dtype_size(x->dtype),
                  rows = region_chunk_rows(whole);
    char *ours = allocate((size_t)(rows * row_bytes), 1),
         *theirs = allocate((size_t)(rows * row_bytes), 1);
    bool ok = true;
    for (int64_t row = 0; ok && *same && row_bytes && row < whole.rows.count; row += rows) {
        const Region region = region_chunk(whole, row, rows);
        ok = archive_read(a, x, region, ours, error) && archive_read(b, y, region, theirs, error);
        *same = memcmp(ours, theirs, (size_t)(region.rows.count * row_bytes)) == 0;
    }
    free(theirs);
    free(ours);
    return ok;
}

static bool compare_models(json_t *observed, Archive *in, Archive *out, Error *error) {
    int64_t unchanged = 0;
    for (size_t i = 0; i < in->tensor_count; i++) {
        bool same;
        if (!compare_tensor(in, out, in->tensors[i].name, &same, error))
            return false;
        unchanged += same;
        if (!same && !json_object_get(observed, "first_changed"))
            put_text(observed, "first_changed", in->tensors[i].name);
    }
    json_put_integer(observed, "tensors_in", (int64_t)in->tensor_count);
    json_put_integer(observed, "tensors_out", (int64_t)out->tensor_count);
    json_put_integer(observed, "tensors_unchanged", unchanged);
    return true;
}

static bool has_fp8(const Archive *model) {
    for (size_t i = 0; i < model->tensor_count; i++) {
        if (strstr(model->tensors[i].name, SCALES_SUFFIX))
            return true;
    }
    return false;
}

// Whether the model has tensors that Moxie reads but never writes: fused experts, the weights of a
// multimodal wrapper, or weights quantized by compressed-tensors or to NVFP4.
static bool has_import_only_tensors(const char *model) {
    Archive archive = {0};
    const bool opened = archive_open_model(&archive, model, NULL, &(Error){0});
    bool found = false;
    for (size_t i = 0; opened && !found && i < archive.tensor_count; i++) {
        const char *name = archive.tensors[i].name;
        found = strcmp(name_in_model(name).text, name) != 0 || ends_with(name, ".weight_scale") ||
                ends_with(name, ".experts.gate_up_proj");
    }
    archive_close(&archive);
    return found;
}

// An export cannot be compared with the user's weights if they are a run's folder, if they are in a
// form that Moxie does not write, or if the recipe drops layers or experts. In those cases this
// first exports the weights, and sets `*model` to that export.
static bool convert_if_needed(WorkFolder *work, const char **model, Error *error) {
    static const char *const CUTS[] = {"model.num_hidden_layers", "model.n_routed_experts",
                                       "model.num_nextn_predict_layers"};
    const Recipe *recipe = &work->card->recipe;
    if (!work_has_input(work, IN_WEIGHTS))
        return true;
    bool converts = folder_is_run(work_model_path(work, *model));
    if (!converts && has_import_only_tensors(work_model_path(work, *model))) {
        converts = true;
        json_object_set_new(work_observed(work), "converted", json_true());
    }
    Draft words = command_of("export", *model, "model", NULL);
    for (size_t i = 0; i < COUNT_OF(CUTS); i++) {
        const Setting *cut = setting_find(SETTINGS, CUTS[i]);
        char *value = setting_describe(cut, recipe);
        if (differences_mention(&recipe->proxy.differences, cut))
            draft_set(&words, "%s=%s", cut->key, value), converts = true;
        free(value);
    }
    *model = converts ? "model" : *model;
    const bool ok = !converts || work_run(work, &words, NULL, error);
    draft_free(&words);
    return ok;
}

// Exports the run with `options`, and records how the export differs from the initial `model`.
static bool export_and_compare(WorkFolder *work, const char *model, const char *run,
                               const char *options, Error *error) {
    if (!convert_if_needed(work, &model, error))
        return false;
    char *name = string_format("%s-export", text_in(work->evidence, "item"));
    Archive in = {0}, out = {0};
    Draft words = command_of("export", run, name, NULL);
    draft_set_words(&words, options);
    bool ok = archive_open_model(&in, work_model_path(work, model), NULL, error);
    if (ok && has_fp8(&in))
        draft_set_words(&words, "--precision fp8");
    ok = ok && work_run(work, &words, NULL, error) &&
         archive_open_model(&out, work_path(work, name), NULL, error) &&
         compare_models(work_observed(work), &in, &out, error);
    archive_close(&out);
    archive_close(&in);
    draft_free(&words);
    free(name);
    return ok;
}

// Makes the run a single step that changes no weight.
static void settings_freeze(Draft *settings, const WorkFolder *work) {
    draft_set_words(settings, "train.steps=1 optimizer.lr=0");
    settings_override(settings, work, "optimizer.router_bias_rate=0 optimizer.name=adamw");
}

// Loads the weights into the engine, checkpoints and exports them, and compares with the input.
bool check_round_trip(WorkFolder *work, Error *error) {
    const char *model;
    if (!work_model(work, &model, error))
        return false;
    Draft settings = {0};
    settings_add_model(&settings, work, model);
    settings_override(&settings, work, "data.mock=true lora.rank=0");
    settings_freeze(&settings, work);
    draft_set(&settings, "checkpoint.every=1");
    const bool ok = work_train(work, &settings, "round_trip-run", NULL, error) &&
                    export_and_compare(work, model, "round_trip-run", "", error);
    draft_free(&settings);
    return ok;
}

enum {
    LORA_RANK = 8,
    MAX_SAMPLE_CHAT_BYTES = 128, // the longest generated chat, including ChatML's markers
};

// Measures the losses before training, by a one-step run of `settings` that changes no weight.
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
    json_object_del(metrics, "before"); // The evidence keeps only the run that follows.
    if (ok && !json_object_get(observed, "held_out_loss_before")) {
        work->failure = FAILURE_BAD_INPUT;
        ok = fail_input(error, "the data is too short to hold any out; give more, or raise "
                               "data.validation");
    }
    draft_free(&frozen);
    free(out);
    return ok;
}

// Measures the held-out loss before training, then trains into the folder `out`. It frees
// `settings`.
static bool measure_and_train(WorkFolder *work, Draft *settings, const char *out, Error *error) {
    const bool ok =
        measure_before(work, settings, error) && work_train(work, settings, out, "run", error);
    draft_free(settings);
    return ok;
}

bool check_pretrain(WorkFolder *work, Error *error) {
    if (!work_require_input(work, IN_TEXT, error))
        return false;
    Draft settings = settings_for_pretraining(work);
    return measure_and_train(work, &settings, "pretrain", error);
}

bool check_resume(WorkFolder *work, Error *error) {
    Draft whole = settings_for_pretraining(work), part = draft_copy(&whole);
    draft_set_integer(&part, "train.stop_after", half_of_steps(work->card));
    const bool ok = work_require_input(work, IN_TEXT, error) &&
                    work_train(work, &whole, "pretrain", "straight", error) &&
                    work_train(work, &part, "resume-run", "stopped", error) &&
                    work_train(work, &whole, "resume-run", "resumed", error);
    draft_free(&part);
    draft_free(&whole);
    return ok;
}

// If the generated chats need longer sequences, train.seq_len grows to a multiple of its value in
// the recipe, so that it still splits evenly over the ranks.
static Draft settings_for_chats(const WorkFolder *work, const char *model) {
    const int64_t length = work->card->recipe.train.seq_len;
    Draft settings = settings_for_train_and_eval(work, model, IN_CHATS, half_of_steps(work->card));
    if (work_input(work, IN_TEMPLATE))
        draft_set(&settings, "data.chat=%s", work_input(work, IN_TEMPLATE));
    if (!work_has_input(work, IN_CHATS) && length < MAX_SAMPLE_CHAT_BYTES)
        draft_set_integer(&settings, "train.seq_len", round_up(MAX_SAMPLE_CHAT_BYTES, length));
    return settings;
}

static bool require_chats(WorkFolder *work, Error *error) {
    return work_require_input(work, IN_CHATS, error) &&
           work_require_input(work, IN_TEMPLATE, error);
}

bool check_sft(WorkFolder *work, Error *error) {
    const char *model;
    if (!require_chats(work, error) || !work_model(work, &model, error))
        return false;
    Draft settings = settings_for_chats(work, model);
    draft_set(&settings, "checkpoint.every=0");
    return measure_and_train(work, &settings, "sft-run", error);
}

// This trains on text, because with packed chats no token would attend beyond its own chat.
bool check_long_context(WorkFolder *work, Error *error) {
    const Recipe *recipe = &work->card->recipe;
    const int64_t length = card_setup(work->card, "long_context");
    const char *model;
    if (!work_require_input(work, IN_TEXT, error) || !work_model(work, &model, error))
        return false;
    Draft settings =
        settings_for_train_and_eval(work, model, IN_TEXT, long_context_steps(work->card));
    draft_set_integer(&settings, "train.seq_len", length);
    // Keep about the same tokens per step, with a batch that is a multiple of DP x PP.
    const int64_t dp_size = recipe_dp_size(recipe),
                  tokens = global_batch_size(&recipe->engine, dp_size) * recipe->train.seq_len;
    draft_set_integer(&settings, "train.global_batch",
                      round_up(ceil_div(tokens, length), dp_size * recipe->parallel.pp));
    draft_set_words(&settings, "train.micro_batch=1 checkpoint.every=0");
    settings_override(&settings, work, "data.isolate_documents=false");
    return measure_and_train(work, &settings, "long_context-run", error);
}

bool check_lora(WorkFolder *work, Error *error) {
    const int64_t rank = work->card->recipe.lora.rank;
    const char *model;
    if (!require_chats(work, error) || !work_model(work, &model, error))
        return false;
    Draft settings = settings_for_chats(work, model);
    settings_override(&settings, work,
                      "loss.mtp=0 mtp.depth=null loss.indexer=0 optimizer.name=adamw");
    bool ok = measure_before(work, &settings, error);
    draft_set_integer(&settings, "lora.rank", rank ? rank : LORA_RANK);
    draft_set_integer(&settings, "checkpoint.every", half_of_steps(work->card));
    ok = ok && work_train(work, &settings, "lora-run", "run", error) &&
         export_and_compare(work, model, "lora-run", "--adapters none", error);
    draft_free(&settings);
    return ok;
}

// The timed runs stop before the recipe's last step, because an MXFP8 run spends extra time in that
// step measuring quantization error.
bool check_speed(WorkFolder *work, const char *precision, Error *error) {
    const Recipe *recipe = &work->card->recipe;
    Draft settings = {0};
    settings_add_model(&settings, work, NULL);
    if (!recipe->data.mock)
        settings_add_data(&settings, work, IN_TEXT);
    if (precision)
        draft_set(&settings, "precision=%s", precision);
    if (recipe->train.steps <= TIMED_STEPS)
        draft_set_integer(&settings, "train.steps", TIMED_STEPS + 1);
    settings_override(&settings, work, "checkpoint.every=0");
    if (work->tuning)
        string_list_extend(&settings.overrides, work->tuning);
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
