#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/outputs.h"
#include "cli/plan_json.h"
#include "cli/plan_text.h"
#include "plan/largest.h"
#include "plan/local.h"
#include "plan/sweep.h"

enum { HARDWARE, DEVICES, JSON, SWEEP, LARGEST, SEARCH, OUT, OPTION_COUNT };

typedef struct {
    Option options[OPTION_COUNT];
    const Notes *notes;
    Draft draft;
    Recipe recipe;
    Hardware hardware;
} Request;

static void print_json(json_t *object) {
    json_dumpf(object, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(object);
}

// `extra` is optional JSON, which goes under `name`. --out gets only a recipe that fits.
static bool answer(const Request *request, const Draft *draft, const Plan *plan, const char *name,
                   json_t *extra, Error *error) {
    const char *out = request->options[OUT].value;
    Remedies remedies = plan->fits ? (Remedies){0} : remedies_find(draft, plan);
    if (request->options[JSON].value) {
        json_t *object = plan_json(plan, &remedies);
        if (extra)
            json_object_set(object, name, extra);
        print_json(object);
    } else {
        print_plan(plan, &remedies);
    }
    json_decref(extra);
    remedies_free(&remedies);
    fflush(stdout);
    if (out && !plan->fits)
        note(request->notes, "%s is not written, since the plan does not fit", out);
    return !out || !plan->fits || output_recipe(out, &plan->recipe, "plan`.", error);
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

// As a number if it is one.
static json_t *value_json(const char *text) {
    int64_t integer;
    return text_to_integer(text, &integer) ? json_integer(integer) : json_string(text);
}

// Returns whether the value could be planned. `rows` is NULL for a table.
static bool sweep_value(Request *request, const char *key, const char *value, int width,
                        json_t *rows, Error *error) {
    Draft draft = draft_copy(&request->draft);
    draft_set(&draft, "%s=%s", key, value);
    Recipe recipe;
    Hardware other = {0};
    Plan plan = {0};
    const bool varies =
        strcasecmp(key, "cluster.hardware") == 0 || strcasecmp(key, "train.backend") == 0;
    const bool ok =
        draft_load(&draft, &recipe, NULL, error) &&
        (!varies || hardware_for(&other, &recipe, request->notes, error)) &&
        plan_create(&plan, &draft, varies ? &other : &request->hardware, PLAN_WHOLE, error);
    if (rows) {
        json_t *row = ok ? plan_json(&plan, NULL) : json_pack("{s:s}", "error", error->message);
        json_object_set_new(row, "value", value_json(value));
        json_array_append_new(rows, row);
    } else if (ok) {
        print_sweep_row(value, width, &plan);
    } else {
        print_sweep_refusal(value, width, error);
    }
    if (ok && varies) { // the footing speaks of the last
        hardware_free(&request->hardware);
        request->hardware = other;
        other = (Hardware){0};
    }
    plan_free(&plan);
    hardware_free(&other);
    recipe_free(&recipe);
    draft_free(&draft);
    return ok;
}

// The recipe is loaded with the first value that it can have, since it may need one.
static bool load_for_sweep(Request *request, const Sweep *sweep, Error *error) {
    bool ok = false;
    for (size_t i = 0; !ok && i < sweep->values.count; i++) {
        Draft draft = draft_copy(&request->draft);
        Error problem;
        draft_set(&draft, "%s=%s", sweep->key, sweep->values.items[i]);
        recipe_free(&request->recipe);
        hardware_free(&request->hardware);
        ok = draft_load(&draft, &request->recipe, i ? NULL : request->notes, &problem) &&
             hardware_for(&request->hardware, &request->recipe, request->notes, &problem) &&
             plan_is_possible(&draft, &request->hardware, &problem);
        if (!ok && i == 0)
            *error = problem;
        draft_free(&draft);
    }
    return ok;
}

static bool run_sweep(Request *request, Error *error) {
    Sweep sweep;
    const bool ok = (sweep_parse(&sweep, request->options[SWEEP].value, error) ||
                     fail_within(error, "--sweep")) &&
                    load_for_sweep(request, &sweep, error);
    json_t *rows = ok && request->options[JSON].value ? json_array() : NULL;
    size_t width = ok ? strlen(sweep.key) : 0;
    for (size_t i = 0; i < sweep.values.count; i++)
        width = strlen(sweep.values.items[i]) > width ? strlen(sweep.values.items[i]) : width;
    if (ok && !rows)
        print_sweep_heading(sweep.key, (int)width);
    for (size_t i = 0; ok && i < sweep.values.count; i++)
        sweep_value(request, sweep.key, sweep.values.items[i], (int)width, rows, error);
    if (rows)
        print_json(json_pack("{s:s, s:o}", "key", sweep.key, "plans", rows));
    else if (ok)
        print_sweep_footing(&request->hardware);
    sweep_free(&sweep);
    return ok;
}

static const Setting *find_growing_setting(const char *key, Error *error) {
    const Setting *s = setting_find(SETTINGS, key);
    Nearest nearest = {.typed = key};
    for (const Setting *each = SETTINGS; !s && each->key; each++)
        nearest_offer(&nearest, each->key);
    if (!s && nearest.best)
        error_set(error, ERROR_INPUT, "--largest: unknown key %s; did you mean %s?", key,
                  nearest.best);
    else if (!s)
        error_set(error, ERROR_INPUT, "--largest: unknown key %s", key);
    else if (s->kind != SETTING_INTEGER || strncmp(s->key, "parallel.", 9) == 0 ||
             strncmp(s->key, "cluster.", 8) == 0)
        error_set(error, ERROR_INPUT,
                  "--largest needs a whole number that memory grows with; use --sweep for %s",
                  s->key);
    else
        return s;
    return NULL;
}

static bool run_largest(Request *request, Error *error) {
    const Setting *s = find_growing_setting(request->options[LARGEST].value, error);
    if (!s)
        return false;
    Draft *draft = &request->draft;
    const Recipe *recipe = &request->recipe;
    if (recipe->parallel.layout && strcmp(s->key, "model.num_hidden_layers") == 0 &&
        !recipe_pins(recipe, "parallel.layout")) {
        note(request->notes,
             "parallel.layout suits only one number of layers, so the chunks are balanced instead");
        draft_set(draft, "parallel.layout=null");
    }
    const int64_t most = s->most < 0x1p40 ? (int64_t)s->most : (int64_t)1 << 40;
    const int64_t value =
        largest_value(draft, s->key, (int64_t)s->least, most, memory_judge(&request->hardware));
    if (value != NONE_FITS)
        draft_set_integer(draft, s->key, value);
    if (!request->options[JSON].value && value != NONE_FITS)
        result_line("the largest that fits is %s=%lld\n", s->key, (long long)value);
    else if (!request->options[JSON].value && plan_is_possible(draft, &request->hardware, error))
        result_line("no value of %s fits; this is the recipe as it is\n", s->key);
    return plan_and_answer(request, draft, "largest",
                           json_pack("{s:s, s:o}", "key", s->key, "value",
                                     value == NONE_FITS ? json_null() : json_integer(value)),
                           error);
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
    if (!!o[SWEEP].value + !!o[LARGEST].value + !!o[SEARCH].value > 1)
        return fail_input(error, "give only one of --sweep, --largest and --search");
    if (o[SWEEP].value)
        return o[OUT].value
                   ? fail_input(error, "--out takes one recipe, so it cannot go with --sweep")
                   : run_sweep(r, error);
    if (!output_check(o[OUT].value, RECIPE_HEADING, error) ||
        !draft_load(&r->draft, &r->recipe, r->notes, error) ||
        !hardware_for(&r->hardware, &r->recipe, r->notes, error))
        return false;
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
        "  --search          plan the fastest layout, recomputation and micro-batch that fit; "
        "what\n"
        "                    the command line gives stays as it is\n"
        "  --out FILE        write what was planned as a recipe\n"
        "\nA plan that does not fit says what would, and exits with 0.\n",
};
