#include "run/hf/export.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/ranks.h"
#include "config/stored_run.h"
#include "io/hub/model_folder.h"

enum { PRECISION, ADAPTERS, STEP, SHARD_SIZE, OVERWRITE, OPTION_COUNT };

typedef struct {
    Option options[OPTION_COUNT];
    const char *source, *destination;
    Draft draft;
} Arguments;

static bool takes_next(const Arguments *a, const char *argument) {
    for (const Option *option = a->options; option < a->options + OPTION_COUNT; option++) {
        if (option->kind != OPTION_FLAG && strcmp(option->name, argument) == 0)
            return true;
    }
    return false;
}

// A folder's name may have = in it, as runs/lr=3 does.
static bool is_setting(const char *argument) {
    return argument[strcspn(argument, "=/")] == '=' && !path_exists(argument);
}

// Takes out the two folders, and reads the rest as other commands do.
static bool split_arguments(Arguments *a, int count, char **arguments, Error *error) {
    char **rest = allocate((size_t)count, sizeof *rest);
    int kept = 0;
    bool ok = true;
    for (int i = 0; ok && i < count; i++) {
        const char *argument = arguments[i];
        if (*argument == '-' || is_setting(argument) || (i && takes_next(a, arguments[i - 1])))
            rest[kept++] = arguments[i];
        else if (a->destination)
            ok = fail_input(error, "expected SOURCE and DEST, but there is also '%s'", argument);
        else
            *(a->source ? &a->destination : &a->source) = argument;
    }
    ok = ok && arguments_parse(&a->draft, a->options, OPTION_COUNT, kept, rest, error) &&
         ((a->destination && *a->source && *a->destination) ||
          fail_input(error,
                     "export needs a SOURCE and a DEST, as in: moxie export runs/book model"));
    free(rest);
    return ok;
}

// `precision=` stands for the option. It does not go to the recipe, where it means another thing.
static bool load_recipe(Recipe *recipe, Arguments *a, const Notes *notes, Error *error) {
    Draft draft = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < a->draft.overrides.count; i++) {
        const char *setting = a->draft.overrides.items[i];
        if (starts_with_any_case(setting, "precision="))
            a->options[PRECISION].value = strchr(setting, '=') + 1;
        else if ((starts_with_any_case(setting, "model.") &&
                  !starts_with_any_case(setting, "model.weights=")) ||
                 starts_with_any_case(setting, "data.tokenizer=") ||
                 starts_with_any_case(setting, "data.chat="))
            draft_set(&draft, "%s", setting);
        else
            ok = fail_input(error,
                            "%s has no bearing on an export, which takes the keys of a model's "
                            "config, data.tokenizer and data.chat",
                            setting);
    }
    char *source = hub_is_name(a->source) ? string_copy(a->source) : path_absolute(a->source);
    ok = ok &&
         (path_is_folder(source) || hub_is_name(source) ||
          fail_input(error, "%s is not a run's folder, a model's, or a model's name on the hub",
                     a->source));
    draft_set(&draft, "model.weights=%s", source);
    draft_set(&draft, "out=" NO_RUN);
    draft_set(&draft, "loss.mtp=0"); // or there would be a note that those layers are not trained
    ok = ok && draft_load(&draft, recipe, notes, error);
    free(source);
    draft_free(&draft);
    return ok;
}

// `choices` ends with NULL, and the first is the default.
static bool read_choice(const Option *option, const char *const *choices, const char *listing,
                        int *choice, Error *error) {
    for (*choice = 0; choices[*choice]; ++*choice) {
        if (!option->value || strcasecmp(option->value, choices[*choice]) == 0)
            return true;
    }
    return fail_input(error, "%s must be %s, not '%s'", option->name, listing, option->value);
}

static bool read_options(ExportRequest *request, const Option *options, Error *error) {
    static const char *const PRECISIONS[] = {"auto", "bf16", "fp8", "fp32", NULL};
    static const char *const FORMS[] = {"merged", "peft", "none", NULL};
    const char *step = options[STEP].value, *size = options[SHARD_SIZE].value;
    int precision, form;
    if (!read_choice(&options[PRECISION], PRECISIONS, "auto, bf16, fp8 or fp32", &precision,
                     error) ||
        !read_choice(&options[ADAPTERS], FORMS, "merged, peft or none", &form, error))
        return false;
    request->precision = (ExportPrecision)precision;
    request->adapters = (AdapterForm)form;
    request->overwrites = options[OVERWRITE].value;
    if (step && !(text_to_integer(step, &request->step) && request->step > 0))
        return fail_input(error, "--step must be the number of a step, not '%s'", step);
    if (size && request->adapters == ADAPTERS_PEFT)
        return fail_input(error,
                          "--shard-size does not go with --adapters peft, which is one file");
    return (text_to_bytes(size ? size : "5GB", &request->shard_bytes) &&
            request->shard_bytes > 0) ||
           fail_input(error, "--shard-size must be a size such as 5GB, not '%s'", size);
}

static void report(Console *console, const ExportRequest *request, const ExportResult *result) {
    char *step = string_format(" of step %lld", (long long)result->step);
    console_line(console, "wrote the %s%s to %s: %s tensors, %s in %lld file%s",
                 request->adapters == ADAPTERS_PEFT ? "adapters" : "model",
                 result->step ? step : "", request->folder, format_grouped(result->tensors).text,
                 format_bytes((double)result->bytes).text, (long long)result->shards,
                 result->shards == 1 ? "" : "s");
    free(step);
}

static int export(Console *console, Job *job, int count, char **arguments) {
    Arguments a = {.options = {[PRECISION] = {"--precision", OPTION_VALUE},
                               [ADAPTERS] = {"--adapters", OPTION_VALUE},
                               [STEP] = {"--step", OPTION_VALUE},
                               [SHARD_SIZE] = {"--shard-size", OPTION_VALUE},
                               [OVERWRITE] = {"--overwrite", OPTION_FLAG}}};
    Recipe recipe = {0};
    ExportRequest request = {&recipe};
    ExportResult result;
    Error error;
    const bool read = split_arguments(&a, count, arguments, &error) &&
                      load_recipe(&recipe, &a, &console->notes, &error) &&
                      read_options(&request, a.options, &error);
    char *folder = read ? path_absolute(a.destination) : NULL;
    request.folder = folder;
    const bool ok = comm_all_ok(&job->comm, read, &error) &&
                    export_write(&request, &job->comm, &result, &console->notes, &error);
    if (ok)
        report(console, &request, &result);
    free(folder);
    recipe_free(&recipe);
    draft_free(&a.draft);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

static int run_export(Console *console, int count, char **arguments) {
    return run_as_rank(export, console, count, arguments);
}

const Command EXPORT_COMMAND = {
    .name = "export",
    .run = run_export,
    .usage = "SOURCE DEST [options] [model.KEY=VALUE ...]",
    .summary = "Write a Hugging Face model folder from a run, or convert a model",
    .details =
        "\nSOURCE is a run's folder, a model's folder, or a model's name on the hub.\n\n"
        "  --precision auto|bf16|fp8|fp32  auto keeps the types that the weights came in, but\n"
        "                                  gives BF16 for FP8 that a run started from\n"
        "  --adapters merged|peft|none     a LoRA run's: merged in, alone, or left out\n"
        "  --step N                        a checkpoint other than the newest\n"
        "  --shard-size SIZE               the most in one file (default: 5GB)\n"
        "  --overwrite                     replace an earlier export in DEST\n\n"
        "model.num_hidden_layers and model.n_routed_experts take the first of each.\n"
        "data.tokenizer and data.chat replace the source's. Under mpirun the ranks divide the\n"
        "shards. For example:\n\n"
        "  moxie export runs/book book-model\n"
        "  moxie export zai-org/GLM-5.1 small model.num_hidden_layers=6 --precision fp8\n",
};
