// `moxie report`: writes an HTML report of runs or of a plan.
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "cli/command.h"
#include "cli/outputs.h"
#include "tools/plan/local.h"
#include "tools/report/report.h"

enum { HARDWARE, DEVICES, OUT };

typedef struct {
    const Option *options;
    const Notes *notes;
    Draft *draft;
    StringList folders; // of the runs; empty for a plan
    Hardware hardware;
} ReportRequest;

// An operand that is not a run's folder is taken as the recipe to plan.
static bool read_operands(ReportRequest *r, const StringList *operands, Error *error) {
    for (size_t i = 0; i < operands->count; i++) {
        const char *operand = operands->items[i];
        char *folder = path_absolute(operand);
        const bool is_run = folder_is_reportable(folder);
        free(folder);
        if (is_run)
            string_list_take(&r->folders, string_copy(operand));
        else if (strcmp(basename(operand), "metrics.jsonl") == 0)
            return fail_input(error, "give the run's folder, not %s", operand);
        else if (operands->count > 1)
            return fail_input(error, "%s is not a run's folder", operand);
        else
            r->draft->name = operand;
    }
    return true;
}

static bool check_settings(const ReportRequest *r, Error *error) {
    const StringList *settings = &r->draft->overrides;
    if (!r->folders.count)
        return r->draft->name || settings->count ||
               fail_input(error, "report needs runs or a recipe, as in: moxie report runs/book");
    for (size_t i = 0; i < settings->count; i++) {
        if (!r->options[HARDWARE].value || !starts_with(settings->items[i], "cluster.hardware="))
            return fail_input(error, "%s is not a run's folder, and only a plan takes settings",
                              settings->items[i]);
    }
    return true;
}

static char *page_of_runs(ReportRequest *r, Error *error) {
    const char *profile = r->options[HARDWARE].value;
    const Recipe naming = {.cluster.hardware = (char *)profile, .train.backend = (char[]){"auto"}};
    Runs runs = {0};
    const bool ok = (!profile || hardware_for(&r->hardware, &naming, r->notes, error)) &&
                    runs_read(&runs, &r->folders, r->notes, error);
    char *page = ok ? report_runs(&runs, profile ? &r->hardware : NULL) : NULL;
    runs_free(&runs);
    return page;
}

static char *page_of_plan(ReportRequest *r, Error *error) {
    const char *name = r->draft->name;
    Recipe recipe;
    Plan plan = {0};
    char *page = NULL;
    if (!draft_load(r->draft, &recipe, r->notes, error)) {
        if (name && !path_is_file(name) && strstr(error->message, name))
            error_prefix(error, "%s is not a run's folder, so it is taken as a recipe", name);
    } else if (hardware_for(&r->hardware, &recipe, r->notes, error) &&
               plan_create(&plan, r->draft, &r->hardware, PLAN_WHOLE | PLAN_EXPLAINED, error)) {
        Suggestions suggestions =
            plan.fits ? (Suggestions){0} : suggestions_find(r->draft, r->draft, &plan);
        page = report_plan(name ? name : "The default recipe", &r->draft->overrides, &plan,
                           &suggestions);
        suggestions_free(&suggestions);
    }
    plan_free(&plan);
    recipe_free(&recipe);
    return page;
}

static bool write_report(ReportRequest *r, Error *error) {
    const char *out = r->options[OUT].value;
    char *wanted = out                     ? string_copy(out)
                   : r->folders.count == 1 ? string_format("%s/report.html", r->folders.items[0])
                                           : string_copy("report.html"),
         *path = path_absolute(wanted), *page = NULL;
    if (output_check(wanted, OUTPUT_REPORT, error))
        page = r->folders.count ? page_of_runs(r, error) : page_of_plan(r, error);
    const bool ok = page && output_write(path, OUTPUT_REPORT, page, error);
    if (ok)
        result_line("%s", path);
    free(page);
    free(path);
    free(wanted);
    return ok;
}

static bool run_report(Invocation *call, Error *error) {
    ReportRequest request = {call->options, call->notes, &call->draft};
    const bool ok = read_operands(&request, &call->operands, error) &&
                    check_settings(&request, error) && write_report(&request, error);
    hardware_free(&request.hardware);
    string_list_free(&request.folders);
    return ok;
}

const Command REPORT_COMMAND = {
    .name = "report",
    .usage = "(RUN ... | RECIPE [key=value ...])",
    .summary = "Write an HTML report of one run, several runs or a plan",
    .details = "It prints the path of the report. A run may still be in progress. Several runs are "
               "each compared with the first. A file that is not a report is never replaced.",
    .flags = TAKES_SETTINGS,
    .max_operands = SIZE_MAX,
    .options = {[HARDWARE] = HARDWARE_OPTION("the hardware profile to plan for; for runs, its "
                                             "capacity is drawn on the memory chart"),
                [DEVICES] = DEVICES_OPTION("the number of devices to plan for"),
                [OUT] = {"--out", "FILE",
                         "where to write the report (default: report.html, in the run's folder if "
                         "there is just one run)"}},
    .run = run_report,
};
