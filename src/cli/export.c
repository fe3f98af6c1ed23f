// `moxie export`: writes a Hugging Face model folder or a PEFT adapter.
#include "run/hf/export.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"
#include "cli/command.h"
#include "config/stored_run.h"
#include "io/hub/model_folder.h"
#include "run/hf/adapt_recipe.h"

enum { PRECISION, ADAPTERS, STEP, SHARD_SIZE, OVERWRITE };

// Loads the recipe of the model to export. For this command, `precision=` is another spelling of
// --precision. It is kept out of the recipe, where that key means the training precision.
static bool load_recipe(Recipe *recipe, Invocation *call, Error *error) {
    const char *name = call->operands.items[0];
    Draft draft = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < call->draft.overrides.count; i++) {
        const char *setting = call->draft.overrides.items[i];
        if (starts_with_any_case(setting, "precision="))
            call->options[PRECISION].value = strchr(setting, '=') + 1;
        else if ((starts_with_any_case(setting, "model.") &&
                  !starts_with_any_case(setting, "model.weights=")) ||
                 starts_with_any_case(setting, "data.tokenizer=") ||
                 starts_with_any_case(setting, "data.chat="))
            draft_set(&draft, "%s", setting);
        else
            ok = fail_input(error,
                            "%s does not apply to export, which accepts only model.* settings, "
                            "data.tokenizer and data.chat",
                            setting);
    }
    char *source = hub_is_name(name) ? string_copy(name) : path_absolute(name);
    ok = ok && (path_is_folder(source) || hub_is_name(source) ||
                fail_input(error,
                           "%s is not a run folder, a model folder, or the name of a model on the "
                           "Hugging Face Hub",
                           name));
    draft_set(&draft, "model.weights=%s", source);
    draft_set(&draft, "out=" NO_RUN);
    draft_set(&draft, "loss.mtp=0"); // avoids a note that the MTP layers are not trained
    ok = ok && draft_load(&draft, recipe, call->notes, error);
    free(source);
    draft_free(&draft);
    return ok;
}

// `choices` ends with NULL, and its first entry is the default. `listing` names them for the error
// message.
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
        return fail_input(
            error, "--shard-size cannot be used with --adapters peft, which writes one file");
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

static bool run_export(Invocation *call, Error *error) {
    Recipe *recipe = &call->recipe;
    char *folder = path_absolute(call->operands.items[1]);
    ExportRequest request = {recipe, .folder = folder};
    ExportResult result;
    const bool loaded =
        load_recipe(recipe, call, error) && read_options(&request, call->options, error);
    const bool ok = comm_all_ok(&call->job->comm, loaded, error) &&
                    recipe_adapt_to_weights(recipe, false, &call->job->comm, call->notes, error) &&
                    export_write(&request, &call->job->comm, &result, call->notes, error);
    if (ok)
        report(call->console, &request, &result);
    free(folder);
    return ok;
}

const Command EXPORT_COMMAND = {
    .name = "export",
    .usage = "SOURCE DEST [model.KEY=VALUE ...]",
    .summary = "Write a Hugging Face model folder from a run, or convert a model",
    .details =
        "SOURCE is a run folder, a model folder, or the name of a model on the Hugging Face Hub. A "
        "lower model.num_hidden_layers or model.n_routed_experts keeps only the first layers or "
        "experts. data.tokenizer and data.chat replace the source's tokenizer and chat format. "
        "Under mpirun the ranks write the shards in parallel. For example:\n\n"
        "  moxie export runs/book book-model\n"
        "  moxie export zai-org/GLM-5.1 small model.num_hidden_layers=6 --precision fp8",
    .flags = TAKES_SETTINGS | RUNS_AS_RANKS,
    .operands = {2, 2},
    .operand_hint = "export needs a SOURCE and a DEST, as in: moxie export runs/book model",
    .options = {[PRECISION] = {"--precision", "auto|bf16|fp8|fp32",
                               "the dtype to write; auto keeps the source's dtypes, but a run that "
                               "started from FP8 weights gets BF16"},
                [ADAPTERS] = {"--adapters", "merged|peft|none",
                              "for a LoRA run: merge the adapters into the weights, write them "
                              "alone in PEFT's format, or leave them out"},
                [STEP] = {"--step", "N", "export the checkpoint of step N (default: the newest)"},
                [SHARD_SIZE] = {"--shard-size", "SIZE",
                                "the maximum size of a safetensors file (default: 5GB)"},
                [OVERWRITE] = {"--overwrite", NULL, "replace an earlier export in DEST"}},
    .run = run_export,
};
