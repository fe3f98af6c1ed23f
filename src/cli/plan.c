#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/outputs.h"
#include "cli/plan_sweep.h"
#include "cli/plan_text.h"
#include "tools/plan/largest.h"
#include "tools/plan/local.h"
#include "tools/plan/plan_json.h"

enum { HARDWARE, DEVICES, JSON, SWEEP, LARGEST, SEARCH, OUT, OPTION_COUNT };

typedef struct {
    Option options[OPTION_COUNT];
    const Notes *notes;
    Draft draft;
    Recipe recipe;
    Hardware hardware;
} Request;

// `extra` is optional JSON, which goes under `name`. --out gets only a recipe that fits.
static bool answer(const Request *request, const Draft *draft, const Plan *plan, const char *name,
                   json_t *extra, Error *error) {
    const char *out = request->options[OUT].value;
    Suggestions suggestions =
        plan->fits ? (Suggestions){0} : suggestions_find(&request->draft, draft, plan);
    if (request->options[JSON].value) {
        json_t *object = plan_json(plan, &suggestions);
        if (extra)
            json_object_set(object, name, extra);
        print_json(object);
    } else {
        print_plan(plan, &suggestions);
    }
    json_decref(extra);
    suggestions_free(&suggestions);
    fflush(stdout);
    if (out && !plan->fits)
        note(request->notes, "%s is not written, since the plan does not fit", out);
    return !out || !plan->fits || output_recipe(out, "plan", "", plan, error);
}

static bool plan_and_answer(const Request *request, const Draft *draft, const char *name,
                            json_t *extra, Error *error) {
    Plan plan;
    const bool ok =
        plan_create(&plan, draft, &request->hardware, PLAN_WHOLE | PLAN_EXPLAINED, error) &&
        answer(request, draft, &plan, name, json_incref(extra), error);
    json_decref(extra);
    plan_free(&plan);
    return ok;
}

static const Setting *find_growing_setting(const char *key, Error *error) {
    const Setting *s = setting_find(SETTINGS, key);
    if (!s)
        settings_refuse_key(SETTINGS, "--largest", key, "moxie help settings", error);
    else if (s->kind != SETTING_INTEGER || strncmp(s->key, "parallel.", 9) == 0 ||
             strncmp(s->key, "cluster.", 8) == 0)
        error_set(error, ERROR_INPUT,
                  "--largest needs a whole number that memory grows with; use --sweep for %s",
                  s->key);
    else
        return s;
    return NULL;
}

// From the value that the recipe has, or would have, which is one that divides.
static Bounds bounds_of(const Setting *s, Recipe recipe) {
    recipe.train.global_batch = global_batch_size(&recipe.engine, recipe_data_ranks(&recipe));
    return (Bounds){(int64_t)s->min, (int64_t)fmin(s->max, 0x1p40),
                    *(const int64_t *)((const char *)&recipe + s->offset)};
}

static void print_largest(const char *key, Largest found) {
    if (found.value == NONE_FITS && found.overflows)
        result_line("no value of %s fits; this is the recipe as it is\n", key);
    else if (found.overflows)
        result_line("the largest that fits is %s=%lld\n", key, (long long)found.value);
    else if (found.value != NONE_FITS)
        result_line("memory does not limit %s: the largest that can be planned is %lld\n", key,
                    (long long)found.value);
}

static bool run_largest(const Request *request, Error *error) {
    const Setting *s = find_growing_setting(request->options[LARGEST].value, error);
    if (!s)
        return false;
    Draft draft = draft_copy(&request->draft);
    balance_chunks_to_vary(&draft, s->key, request->notes);
    const Largest found = largest_value(&draft, s->key, bounds_of(s, request->recipe),
                                        memory_judge(&request->hardware));
    if (found.value != NONE_FITS)
        draft_set_integer(&draft, s->key, found.value);
    if (!request->options[JSON].value)
        print_largest(s->key, found);
    const bool ok = plan_and_answer(
        request, &draft, "largest",
        json_pack("{s:s, s:o, s:b}", "key", s->key, "value",
                  found.value == NONE_FITS ? json_null() : json_integer(found.value),
                  "limited_by_memory", found.overflows),
        error);
    draft_free(&draft);
    return ok;
}

static bool run_search(const Request *request, Error *error) {
    Search search;
    bool ok = search_layouts(&search, &request->draft, &request->recipe, &request->hardware,
                             USUAL_SEARCH_BUDGET, error);
    if (ok) {
        json_t *plans = json_array();
        for (int i = 0; i < search.count; i++)
            json_array_append_new(plans, plan_json(&search.finalists[i].plan, NULL));
        if (!request->options[JSON].value)
            print_search(&search);
        ok = answer(request, &search.finalists[0].draft, &search.finalists[0].plan, "search",
                    json_pack("{s:i, s:o}", "planned", search.tried, "plans", plans), error);
    }
    search_free(&search);
    return ok;
}

static bool serve(Request *r, Error *error) {
    const Option *o = r->options;
    r->draft.resumes = draft_names_out(&r->draft);
    if (!!o[SWEEP].value + !!o[LARGEST].value + !!o[SEARCH].value > 1)
        return fail_input(error, "give only one of --sweep, --largest and --search");
    if (o[SWEEP].value)
        return o[OUT].value
                   ? fail_input(error, "--out takes one recipe, so it cannot go with --sweep")
                   : run_sweep(&r->draft, o[SWEEP].value, o[JSON].value, r->notes, error);
    if (!output_check(o[OUT].value, OUTPUT_RECIPE, error) ||
        !draft_load(&r->draft, &r->recipe, r->notes, error) ||
        !hardware_for(&r->hardware, &r->recipe, r->notes, error))
        return false;
    recipe_note_open_seq_len(&r->recipe, r->notes);
    return o[LARGEST].value  ? run_largest(r, error)
           : o[SEARCH].value ? run_search(r, error)
                             : plan_and_answer(r, &r->draft, NULL, NULL, error);
}

static int run_plan(Console *console, int count, char **arguments) {
    Request request = {.options = {[HARDWARE] = {"--hardware", OPTION_VALUE, "cluster.hardware"},
                                   [DEVICES] = {"--devices", OPTION_VALUE, "cluster.devices"},
                                   [JSON] = {"--json", OPTION_FLAG},
                                   [SWEEP] = {"--sweep", OPTION_VALUE},
                                   [LARGEST] = {"--largest", OPTION_VALUE},
                                   [SEARCH] = {"--search", OPTION_FLAG},
                                   [OUT] = {"--out", OPTION_VALUE}},
                       .notes = &console->notes};
    Error error;
    const bool ok =
        arguments_parse(&request.draft, request.options, OPTION_COUNT, count, arguments, &error) &&
        serve(&request, &error) && output_flush(&error);
    hardware_free(&request.hardware);
    recipe_free(&request.recipe);
    draft_free(&request.draft);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command PLAN_COMMAND = {
    .name = "plan",
    .run = run_plan,
    .usage = "[RECIPE] [key=value ...] [--hardware NAME] [--devices N] [OPTION ...]",
    .summary = "Give a run's size, memory, traffic and forecast speed, without running it",
    .details =
        "\n"
        "  --hardware NAME   a profile from `moxie hardware`, or its file (default: the recipe's\n"
        "                    cluster.hardware, or this machine)\n"
        "  --devices N       (default: cluster.devices, or the fewest that the layout needs)\n"
        "  --json            print JSON, not tables\n"
        "  --sweep KEY=LIST  a row for each value: 4..17, 0..64+8, 1024..65536x2, or none,full\n"
        "  --largest KEY     plan the largest value of that key that fits\n"
        "  --search          plan the fastest layout, recomputation and micro-batch that fit;\n"
        "                    what the command line gives stays as it is\n"
        "  --out FILE        write what was planned as a recipe\n"
        "\nA plan that does not fit says what would, and exits with 0.\n",
};
