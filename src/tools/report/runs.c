#include "tools/report/runs.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "config/stored_run.h"
#include "run/log/history.h"
#include "run/recipe/load.h"
#include "run/train/rank_report.h"

static const char *const METRIC_KEYS[METRIC_LOSS_DIFFERENCE] = {
    "lm_loss",   "val_loss", "mtp_loss",    "indexer_loss", "balance_loss",
    "grad_norm", "lr",       "step_time_s", "tokens_per_s", "model_tflops_per_device"};

static const int64_t MAX_STEPS = (int64_t)1 << 50; // an axis must tell one from the next

typedef struct {
    int64_t step;
    double loss;
} StepLoss;

// The first run's losses, which are all that grows with a run's length, and only in a comparison.
typedef struct {
    StepLoss *items;
    size_t count;
} Baseline;

typedef struct {
    ReportedRun *run;
    Baseline *baseline; // NULL for a lone run
    bool is_baseline;
    size_t next; // in the baseline
} MetricsReader;

static double number_or_nan(const json_t *value) {
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static void compare_loss(MetricsReader *reader, StepLoss own) {
    Baseline *base = reader->baseline;
    if (reader->is_baseline) {
        base->items = grow(base->items, base->count, sizeof *base->items);
        base->items[base->count++] = own;
        return;
    }
    while (reader->next < base->count && base->items[reader->next].step < own.step)
        reader->next++;
    if (reader->next < base->count && base->items[reader->next].step == own.step)
        curve_add(&reader->run->curves[METRIC_LOSS_DIFFERENCE], own.step,
                  own.loss - base->items[reader->next].loss);
}

static bool take_step(void *context, json_t *line, Error *error) {
    MetricsReader *reader = context;
    ReportedRun *run = reader->run;
    const int64_t step = json_integer_value(json_object_get(line, "step"));
    if (step <= run->last_step || step > MAX_STEPS)
        return fail_input(error, "%s: step %lld cannot follow step %lld in the metrics",
                          run->folder, (long long)step, (long long)run->last_step);
    run->first_step = run->first_step ? run->first_step : step;
    run->last_step = step;
    for (Metric m = 0; m < METRIC_LOSS_DIFFERENCE; m++) {
        const json_t *value = json_object_get(line, METRIC_KEYS[m]);
        const bool may_be_off = m >= METRIC_MTP_LOSS && m <= METRIC_BALANCE_LOSS;
        if (value && !(may_be_off && number_or_nan(value) == 0))
            curve_add(&run->curves[m], step, number_or_nan(value));
    }
    if (json_is_true(json_object_get(line, "skipped")) && !run->skipped++)
        run->first_skipped = step;
    run->tokens = json_number_value(json_object_get(line, "tokens"));
    run->peak_bytes = json_number_value(json_object_get(line, "peak_bytes"));
    loads_add(&run->loads, step, json_object_get(line, "expert_load"));
    quantization_log_add(&run->quantization, step, json_object_get(line, "mxfp8"));
    if (reader->baseline)
        compare_loss(reader, (StepLoss){step, number_or_nan(json_object_get(line, "lm_loss"))});
    return true;
}

static bool read_recipe(ReportedRun *run, Error *error) {
    Entries entries = {0};
    char *path = string_format("%s/recipe.yaml", run->folder),
         *text = stored_run_read(&entries, run->folder, SOURCE_RECIPE, error)
                     ? text_read(path, 1 << 20, error)
                     : NULL;
    const bool ok = text && recipe_parse(&run->recipe, text, path, error);
    entries_free(&entries);
    free(text);
    free(path);
    return ok;
}

// A job writes these as it ends. The page is of use without them.
static void read_extras(ReportedRun *run, const Notes *notes) {
    char *trace = string_format("%s/trace.json", run->folder),
         *path = string_format("%s/ranks.json", run->folder);
    Error error;
    if (path_exists(trace) && !op_times_read(&run->op_times, trace, &error))
        note(notes, "%s; the report goes without it", error.message);
    json_t *rank_report = NULL;
    if (path_exists(path) && !(rank_report = rank_report_read(run->folder, &error)))
        note(notes, "%s; the report goes without it", error.message);
    if (json_array_size(json_object_get(rank_report, "ranks")))
        run->ranks = json_incref(json_object_get(rank_report, "ranks"));
    json_decref(rank_report);
    free(path);
    free(trace);
}

// Each folder's path, without the folders above that all share.
static void name_runs(Runs *runs) {
    const char *first = runs->items[0].folder;
    size_t shared = 0;
    for (size_t end = 0; first[end]; end++) {
        bool in_all = first[end] == '/';
        for (int i = 1; in_all && i < runs->count; i++)
            in_all = strncmp(runs->items[i].folder, first, end + 1) == 0;
        shared = in_all ? end + 1 : shared;
    }
    for (int i = 0; i < runs->count; i++)
        runs->items[i].name = runs->items[i].folder + shared;
}

bool folder_is_reportable(const char *folder) {
    return path_is_folder(folder) && (folder_is_run(folder) || history_exists(folder));
}

static bool check_folder(const Runs *runs, const char *folder, const char *typed, Error *error) {
    for (int i = 0; i < runs->count - 1; i++) {
        if (strcmp(runs->items[i].folder, folder) == 0)
            return fail_input(error, "the run in %s is given twice", typed);
    }
    return folder_is_reportable(folder) || fail_input(error, "%s is not a run's folder", typed);
}

bool runs_read(Runs *runs, const StringList *folders, const Notes *notes, Error *error) {
    *runs = (Runs){0};
    if (folders->count > MAX_RUNS)
        return fail_input(error, "a page can tell %d runs apart, not %zu", MAX_RUNS,
                          folders->count);
    runs->items = allocate(folders->count, sizeof *runs->items);
    bool ok = true;
    for (size_t i = 0; ok && i < folders->count; i++) {
        ReportedRun *run = &runs->items[runs->count++];
        run->folder = path_absolute(folders->items[i]);
        ok = check_folder(runs, run->folder, folders->items[i], error) && read_recipe(run, error);
    }
    Baseline baseline = {0};
    for (ReportedRun *run = runs->items; ok && run < runs->items + runs->count; run++) {
        MetricsReader reader = {run, runs->count > 1 ? &baseline : NULL, run == runs->items};
        ok = !history_exists(run->folder) || history_read(run->folder, take_step, &reader, error);
        if (ok)
            read_extras(run, notes);
        if (run->first_step && (!runs->first_step || run->first_step < runs->first_step))
            runs->first_step = run->first_step;
        runs->last_step = max_i64(runs->last_step, run->last_step);
    }
    free(baseline.items);
    if (ok)
        name_runs(runs);
    return ok;
}

void runs_free(Runs *runs) {
    for (ReportedRun *run = runs->items; run && run < runs->items + runs->count; run++) {
        free(run->folder);
        recipe_free(&run->recipe);
        loads_free(&run->loads);
        rounding_log_free(&run->quantization);
        json_decref(run->ranks);
    }
    free(runs->items);
    *runs = (Runs){0};
}
