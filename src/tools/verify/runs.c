#include "tools/verify/runs.h"

#include <stdlib.h>
#include <string.h>

#include "engine/backend/choose.h"
#include "run/log/history.h"
#include "run/recipe/load.h"
#include "run/train/rank_report.h"
#include "tools/verify/files.h"
#include "tools/verify/portable.h"

static json_t *describe(const char *processor, const char *kernels, size_t devices, size_t hosts,
                        json_int_t threads) {
    json_t *hardware = json_object();
    put_text(hardware, "processor", processor);
    put_text(hardware, "kernels", kernels);
    json_put_integer(hardware, "devices", (int64_t)devices);
    json_put_integer(hardware, "hosts", (int64_t)hosts);
    json_put_integer(hardware, "threads_per_device", threads);
    return hardware;
}

json_t *hardware_here(const TrainSettings *train, Error *error) {
    Backend backend;
    if (!backend_choose(&backend, train, 1, error))
        return NULL;
    char *processor = processor_name(train->device);
    json_t *hardware = describe(processor, backend.name, 1, 1, backend.threads);
    free(processor);
    return hardware;
}

// What the ranks have under `key`, each value once.
static json_t *distinct(const json_t *ranks, const char *key) {
    json_t *values = json_array();
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        json_t *value = json_object_get(json_array_get(ranks, i), key);
        if (value && !array_has(values, value))
            json_array_append(values, value);
    }
    return values;
}

static json_t *hardware_of(const json_t *ranks) {
    json_t *processors = distinct(ranks, "processor"), *kernels = distinct(ranks, "kernels"),
           *hosts = distinct(ranks, "host");
    char *processor = value_text(processors), *kernel = value_text(kernels);
    json_t *hardware =
        describe(processor, kernel, json_array_size(ranks), json_array_size(hosts),
                 json_integer_value(json_object_get(json_array_get(ranks, 0), "threads")));
    free(kernel);
    free(processor);
    json_decref(hosts);
    json_decref(kernels);
    json_decref(processors);
    return hardware;
}

static bool add_rank_report(json_t *evidence, const char *folder, Error *error) {
    json_t *rank_report = rank_report_read(folder, error);
    const json_t *ranks = json_object_get(rank_report, "ranks");
    const bool ok =
        (rank_report || fail_within(error, "a run says where it ran once it has ended")) &&
        ((*text_in(rank_report, "commit") && *text_in(rank_report, "date") &&
          *text_in(json_array_get(ranks, 0), "processor")) ||
         fail_input(error,
                    "%s/ranks.json is an earlier release's: it lacks the commit, the date "
                    "or the processor",
                    folder));
    if (ok) {
        put_text(evidence, "commit", text_in(rank_report, "commit"));
        put_text(evidence, "date", text_in(rank_report, "date"));
        json_object_set_new(evidence, "hardware", hardware_of(ranks));
    }
    json_decref(rank_report);
    return ok;
}

static bool add_recipe(json_t *evidence, const char *folder, const json_t *names, Error *error) {
    char *text = card_file_read(folder, "recipe.yaml", error);
    Recipe recipe = {0};
    const bool ok = text &&
                    (starts_with(text, RUN_RECIPE_HEADING) ||
                     fail_input(error, "%s is not a run's folder", folder)) &&
                    recipe_parse(&recipe, text, folder, error);
    if (ok) {
        char *portable = portable_run_recipe(&recipe, names);
        put_text(evidence, "recipe", portable);
        free(portable);
    }
    recipe_free(&recipe);
    free(text);
    return ok;
}

typedef struct {
    json_t *lines;
    int64_t last_step;
} MetricsExcerpt;

static bool keep_line(void *context, json_t *line, Error *error) {
    static const char *const KEPT[] = {"step",        "loss",         "lm_loss",
                                       "mtp_loss",    "val_loss",     "grad_norm",
                                       "step_time_s", "tokens_per_s", "model_tflops_per_device",
                                       "peak_bytes",  "skipped"};
    const MetricsExcerpt *excerpt = context;
    if (number_in(line, "step") > (double)excerpt->last_step)
        return true;
    json_t *kept = json_object();
    for (size_t i = 0; i < COUNT_OF(KEPT); i++) {
        json_t *value = json_object_get(line, KEPT[i]);
        if (json_is_number(value) || json_is_boolean(value) || json_is_null(value))
            json_object_set(kept, KEPT[i], value);
    }
    json_array_append_new(excerpt->lines, kept);
    return true;
}

bool evidence_add_run(json_t *evidence, const char *name, const char *folder, int64_t last_step,
                      const json_t *path_names, Error *error) {
    MetricsExcerpt excerpt = {json_array(), last_step};
    const bool ok =
        history_read(folder, keep_line, &excerpt, error) &&
        (json_array_size(excerpt.lines) || fail_input(error, "%s has no steps", folder)) &&
        add_recipe(evidence, folder, path_names, error);
    if (ok)
        json_object_set(json_object_get(evidence, "metrics"), name, excerpt.lines);
    json_decref(excerpt.lines);
    return ok && add_rank_report(evidence, folder, error);
}
