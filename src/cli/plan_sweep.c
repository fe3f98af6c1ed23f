#include "cli/plan_sweep.h"

#include <stdlib.h>
#include <strings.h>

#include "base/text.h"
#include "cli/outputs.h"
#include "cli/plan_text.h"
#include "tools/plan/forecast.h"
#include "tools/plan/local.h"
#include "tools/plan/plan_json.h"
#include "tools/plan/sweep.h"

void balance_chunks_to_vary(Draft *draft, const char *key, const Notes *notes) {
    Recipe recipe;
    const bool moves_chunks = strcasecmp(key, "model.num_hidden_layers") == 0 ||
                              strcasecmp(key, "parallel.pp") == 0 ||
                              strcasecmp(key, "parallel.vp") == 0;
    if (draft_load(draft, &recipe, NULL, &(Error){0}) && moves_chunks && recipe.parallel.layout &&
        !recipe_pins(&recipe, "parallel.layout")) {
        note(notes, "parallel.layout suits only one %s, so the chunks are balanced instead", key);
        draft_set(draft, "parallel.layout=null");
    }
    recipe_free(&recipe);
}

typedef struct {
    const Draft *draft;
    Sweep sweep;
    const Notes *notes;
    Hardware hardware; // it has no name until it is read
    int width;
    json_t *rows;     // NULL for a table
    StringList bases; // of the forecasts, each once
} Table;

// Unless the key changes the hardware, one reading of this machine serves every row.
static bool plan_value(Table *t, const char *value, const Notes *notes, Plan *plan, Error *error) {
    const char *key = t->sweep.key;
    Draft draft = draft_copy(t->draft);
    Recipe recipe;
    draft_set(&draft, "%s=%s", key, value);
    if (strcasecmp(key, "cluster.hardware") == 0 || strcasecmp(key, "train.backend") == 0)
        hardware_free(&t->hardware);
    bool ok = draft_load(&draft, &recipe, notes, error);
    if (ok && !t->hardware.name && !(ok = hardware_for(&t->hardware, &recipe, t->notes, error)))
        hardware_free(&t->hardware);
    *plan = (Plan){0};
    ok = ok && plan_create(plan, &draft, &t->hardware, PLAN_WHOLE, error);
    recipe_free(&recipe);
    draft_free(&draft);
    return ok;
}

// The error is the first value's.
static bool has_a_plan(Table *t, Error *error) {
    bool ok = false;
    for (size_t i = 0; !ok && i < t->sweep.values.count; i++) {
        Plan plan;
        ok = plan_value(t, t->sweep.values.items[i], i ? NULL : t->notes, &plan,
                        i ? &(Error){0} : error);
        plan_free(&plan);
    }
    return ok;
}

static void remember_basis(Table *t) {
    char *basis = string_format("for %s, %s", t->hardware.name, forecast_basis(&t->hardware));
    for (size_t i = 0; i < t->bases.count; i++) {
        if (strcmp(t->bases.items[i], basis) == 0) {
            free(basis);
            return;
        }
    }
    string_list_take(&t->bases, basis);
}

static void add_row(Table *t, const char *value) {
    Plan plan;
    Error error;
    int64_t integer;
    const bool ok = plan_value(t, value, NULL, &plan, &error);
    if (t->rows) {
        json_t *row = ok ? plan_json(&plan, NULL) : json_pack("{s:s}", "error", error.message);
        json_object_set_new(row, "value",
                            text_to_integer(value, &integer) ? json_integer(integer)
                                                             : json_string(value));
        json_array_append_new(t->rows, row);
    } else if (ok) {
        print_sweep_row(value, t->width, &plan);
        remember_basis(t);
    } else {
        print_sweep_refusal(value, t->width, &error);
    }
    plan_free(&plan);
}

static void fill_table(Table *t, bool json) {
    const StringList *values = &t->sweep.values;
    t->width = (int)strlen(t->sweep.key);
    for (size_t i = 0; i < values->count; i++)
        t->width = (int)max_i64(t->width, (int64_t)strlen(values->items[i]));
    if (json)
        t->rows = json_array();
    else
        print_sweep_heading(t->sweep.key, t->width);
    for (size_t i = 0; i < values->count; i++)
        add_row(t, values->items[i]);
    if (json)
        print_json(json_pack("{s:s, s:o}", "key", t->sweep.key, "plans", t->rows));
    else
        print_sweep_footing(&t->bases);
}

bool run_sweep(Draft *draft, const char *text, bool json, const Notes *notes, Error *error) {
    Table table = {draft, .notes = notes};
    bool ok = sweep_parse(&table.sweep, text, error) || fail_within(error, "--sweep");
    if (ok)
        balance_chunks_to_vary(draft, table.sweep.key, notes);
    ok = ok && has_a_plan(&table, error);
    if (ok)
        fill_table(&table, json);
    string_list_free(&table.bases);
    hardware_free(&table.hardware);
    sweep_free(&table.sweep);
    return ok;
}
