#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "cli/commands.h"
#include "cli/outputs.h"
#include "tools/plan/local.h"
#include "tools/report/report.h"

enum { HARDWARE, DEVICES, OUT, OPTION_COUNT };

typedef struct {
    Option options[OPTION_COUNT];
    const Notes *notes;
    StringList folders; // none for a plan
    Draft draft;
    Hardware hardware;
} Request;

static bool names_a_run(const char *argument) {
    char *folder = path_absolute(argument);
    const bool is_run = *argument && *argument != '-' && folder_is_reportable(folder);
    free(folder);
    return is_run;
}

static bool check_settings(const Request *r, Error *error) {
    const StringList *settings = &r->draft.overrides;
    if (!r->folders.count)
        return r->draft.name || settings->count ||
               fail_input(error, "report needs runs or a recipe, as in: moxie report runs/book");
    for (size_t i = 0; i < settings->count; i++) {
        if (!r->options[HARDWARE].value || !starts_with(settings->items[i], "cluster.hardware="))
            return fail_input(error, "%s is not a run's folder, and only a plan takes settings",
                              settings->items[i]);
    }
    return true;
}

// Takes out the runs, and reads the rest as `moxie plan` would.
static bool read_arguments(Request *r, int count, char **arguments, Error *error) {
    char **rest = allocate((size_t)count + 1, sizeof *rest);
    int left = 0;
    for (int i = 0; i < count; i++) {
        const bool is_value = i && arguments[i - 1][0] == '-' && !strchr(arguments[i - 1], '=');
        if (!is_value && names_a_run(arguments[i]))
            string_list_take(&r->folders, string_copy(arguments[i]));
        else
            rest[left++] = arguments[i];
    }
    const bool ok = arguments_parse(&r->draft, r->options, OPTION_COUNT, left, rest, error);
    free(rest);
    const char *name = r->draft.name;
    if (name && strcmp(basename(name), "metrics.jsonl") == 0)
        return fail_input(error, "give the run's folder, not %s", name);
    if (name && r->folders.count)
        return fail_input(error, "%s is not a run's folder", name);
    return ok && check_settings(r, error);
}

static char *page_of_runs(Request *r, Error *error) {
    const char *profile = r->options[HARDWARE].value;
    const Recipe naming = {.cluster.hardware = (char *)profile, .train.backend = (char[]){"auto"}};
    Runs runs = {0};
    const bool ok = (!profile || hardware_for(&r->hardware, &naming, r->notes, error)) &&
                    runs_read(&runs, &r->folders, r->notes, error);
    char *page = ok ? report_runs(&runs, profile ? &r->hardware : NULL) : NULL;
    runs_free(&runs);
    return page;
}

static char *page_of_plan(Request *r, Error *error) {
    const char *name = r->draft.name;
    Recipe recipe;
    Plan plan = {0};
    char *page = NULL;
    if (!draft_load(&r->draft, &recipe, r->notes, error)) {
        if (name && !path_is_file(name) && strstr(error->message, name))
            error_prefix(error, "%s is not a run's folder, so it is taken as a recipe", name);
    } else if (hardware_for(&r->hardware, &recipe, r->notes, error) &&
               plan_create(&plan, &r->draft, &r->hardware, PLAN_WHOLE | PLAN_EXPLAINED, error)) {
        Suggestions suggestions =
            plan.fits ? (Suggestions){0} : suggestions_find(&r->draft, &r->draft, &plan);
        page = report_plan(name ? name : "The default recipe", &r->draft.overrides, &plan,
                           &suggestions);
        suggestions_free(&suggestions);
    }
    plan_free(&plan);
    recipe_free(&recipe);
    return page;
}

static bool write_report(Request *r, Error *error) {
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

static int run_report(Console *console, int count, char **arguments) {
    Request request = {.options = {[HARDWARE] = {"--hardware", OPTION_VALUE, "cluster.hardware"},
                                   [DEVICES] = {"--devices", OPTION_VALUE, "cluster.devices"},
                                   [OUT] = {"--out", OPTION_VALUE}},
                       .notes = &console->notes};
    Error error;
    const bool ok = read_arguments(&request, count, arguments, &error) &&
                    write_report(&request, &error) && output_flush(&error);
    hardware_free(&request.hardware);
    draft_free(&request.draft);
    string_list_free(&request.folders);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command REPORT_COMMAND = {
    .name = "report",
    .run = run_report,
    .usage = "RUN [RUN ...] | RECIPE [key=value ...] [--hardware NAME] [--devices N] [--out FILE]",
    .summary = "Write an HTML page of a run, of runs side by side, or of a plan",
    .details =
        "\n"
        "  --out FILE        (default: report.html, in the run's folder if there is just one)\n"
        "  --hardware NAME   what to plan for; for runs, the capacity to draw their memory "
        "against\n"
        "  --devices N       how many to plan for\n"
        "\nIt prints the page's path. A run may still be going. Runs are compared with the first.\n"
        "A file that is not a report is never replaced.\n",
};
