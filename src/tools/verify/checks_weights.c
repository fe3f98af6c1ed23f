// The trials in which weights go into a run, and must come out of it the same.
#include <stdlib.h>
#include <string.h>

#include "config/differences.h"
#include "config/stored_run.h"
#include "run/checkpoint/archive.h"
#include "run/hf/weight.h"
#include "tools/verify/checks.h"
#include "tools/verify/training.h"

enum { BUFFER_BYTES = 4 << 20 };

// Sets `*same`, and fails only if they cannot be read.
static bool compare_tensor(Archive *a, Archive *b, const char *name, bool *same, Error *error) {
    *same = false;
    if (!archive_has(b, name))
        return true;
    Archived *x = archive_find(a, name, error), *y = x ? archive_find(b, name, error) : NULL;
    if (!y)
        return false;
    *same = x->dtype == y->dtype && shape_equal(x->shape, y->shape);
    const Box whole = box_of_shape(x->shape);
    const int64_t row_bytes = whole.cols.count * dtype_size(x->dtype),
                  rows = max_i64(1, BUFFER_BYTES / max_i64(row_bytes, 1));
    const size_t capacity = (size_t)(min_i64(rows, whole.rows.count) * row_bytes) + 1;
    char *ours = allocate(capacity, 1), *theirs = allocate(capacity, 1);
    bool ok = true;
    for (int64_t row = 0; ok && *same && row_bytes && row < whole.rows.count; row += rows) {
        const Box box = {{row, min_i64(rows, whole.rows.count - row)}, whole.cols};
        ok = archive_read(a, x, box, ours, error) && archive_read(b, y, box, theirs, error);
        *same = memcmp(ours, theirs, (size_t)(box.rows.count * row_bytes)) == 0;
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

// Given weights that are a run's, or that the recipe cuts, are no folder to compare with. Then
// `*model` becomes their conversion.
static bool convert_if_needed(WorkFolder *work, const char **model, Error *error) {
    static const char *const CUTS[] = {"model.num_hidden_layers", "model.n_routed_experts",
                                       "model.num_nextn_predict_layers"};
    const Recipe *recipe = &work->card->recipe;
    if (!work_has_input(work, IN_WEIGHTS))
        return true;
    char *path = work_model_path(work, *model);
    bool converts = folder_is_run(path);
    free(path);
    Draft words = {0};
    draft_set(&words, "export");
    draft_set(&words, "%s", *model);
    draft_set(&words, "model");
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

bool export_and_compare(WorkFolder *work, const char *model, const char *run, const char *options,
                        Error *error) {
    if (!convert_if_needed(work, &model, error))
        return false;
    char *name = string_format("%s-export", text_in(work->evidence, "item")),
         *source = work_model_path(work, model), *copy = work_path(work, name);
    Archive in = {0}, out = {0};
    Draft words = {0};
    draft_set(&words, "export");
    draft_set(&words, "%s", run);
    draft_set(&words, "%s", name);
    draft_set_words(&words, options);
    bool ok = archive_open_model(&in, source, NULL, error);
    if (ok && has_fp8(&in))
        draft_set_words(&words, "--precision fp8");
    ok = ok && work_run(work, &words, NULL, error) && archive_open_model(&out, copy, NULL, error) &&
         compare_models(work_observed(work), &in, &out, error);
    archive_close(&out);
    archive_close(&in);
    draft_free(&words);
    free(copy);
    free(source);
    free(name);
    return ok;
}

// Through the engine and a checkpoint, not only from one file to another.
bool check_round_trip(WorkFolder *work, Error *error) {
    const char *model;
    if (!work_model(work, &model, error))
        return false;
    Draft settings = settings_begin(work, model);
    settings_override(&settings, work, "data.mock=true lora.rank=0");
    settings_freeze(&settings, work);
    draft_set(&settings, "checkpoint.every=1");
    const bool ok = work_train(work, &settings, "round_trip-run", NULL, error) &&
                    export_and_compare(work, model, "round_trip-run", "", error);
    draft_free(&settings);
    return ok;
}
