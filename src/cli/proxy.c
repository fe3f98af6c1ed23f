// `moxie proxy`: scales a model down to a budget of parameters or memory.
#include "tools/plan/proxy.h"

#include <stdlib.h>
#include <strings.h>

#include "base/text.h"
#include "cli/command.h"
#include "cli/outputs.h"
#include "tools/plan/hardware.h"

enum { PARAMETERS, MEMORY, HARDWARE, DEVICES, OUT };

// A proxy for this machine leaves some headroom, because memory that is free now may not be later.
static const double LOCAL_MEMORY_FRACTION = 0.8;

// The cluster.* settings on the command line describe the proxy's cluster, not the original
// model's, so this moves them to a separate draft. `device` goes into both drafts.
static Draft split_off_cluster(Draft *draft) {
    Draft cluster = {0}, rest = {draft->name};
    for (size_t i = 0; i < draft->overrides.count; i++) {
        const char *setting = draft->overrides.items[i];
        draft_set(starts_with_any_case(setting, "cluster.") ? &cluster : &rest, "%s", setting);
        if (starts_with_any_case(setting, "device="))
            draft_set(&cluster, "%s", setting);
    }
    draft_free(draft);
    *draft = rest;
    return cluster;
}

static bool read_amount(const Option *option, bool (*read)(const char *, int64_t *), int64_t min,
                        const char *example, int64_t *amount, Error *error) {
    *amount = 0;
    return !option->value || (read(option->value, amount) && *amount >= min) ||
           fail_input(error, "%s needs an amount such as %s, not '%s'", option->name, example,
                      option->value);
}

static bool read_budget(Budget *budget, Hardware *hardware, const Recipe *target,
                        const Option *options, const Notes *notes, Error *error) {
    int64_t bytes;
    *budget = (Budget){.hardware = hardware,
                       .hardware_name = target->cluster.hardware,
                       .devices = target->cluster.devices};
    if (!read_amount(&options[PARAMETERS], text_to_count, 1000, "50B or 100M", &budget->parameters,
                     error) ||
        !read_amount(&options[MEMORY], text_to_bytes, 1 << 20, "8GiB or 80GB", &bytes, error) ||
        !hardware_for(hardware, target, notes, error))
        return false;
    budget->memory = bytes || budget->hardware_name || !budget->parameters;
    if (bytes > (int64_t)(hardware->memory_gib * 0x1p30))
        note(notes, "--memory is more than the %s that %s has; choose other --hardware",
             format_bytes(hardware->memory_gib * 0x1p30).text, hardware->name);
    if (bytes)
        hardware->memory_gib = (double)bytes / 0x1p30;
    else if (hardware->is_local)
        hardware->memory_gib *= LOCAL_MEMORY_FRACTION;
    return true;
}

static bool report(Console *console, const Plan *plan, const char *out, Error *error) {
    const ShortText parameters = format_count((double)plan->counts.parameters);
    char *remark =
        string_format("%s parameters. proxy.differences lists what was changed", parameters.text);
    const bool ok = output_recipe(out, "proxy", remark, plan, error) && output_flush(error);
    free(remark);
    if (ok)
        console_line(
            console, "the proxy has %s parameters in %lld layers, and needs %s on %s%d device%s",
            parameters.text, (long long)plan->recipe.model.num_hidden_layers,
            format_bytes((double)plan_peak_bytes(plan)).text, plan->devices > 1 ? "each of " : "",
            plan->devices, plan->devices > 1 ? "s" : "");
    const ModelConfig *model = &plan->recipe.model;
    if (ok && model_has_indexer(model) && model->index_topk >= plan->recipe.train.seq_len)
        note(&console->notes,
             "model.index_topk is not below train.seq_len, so attention will not be sparse");
    if (ok && !plan->fits)
        note(&console->notes,
             "that is more memory than %s has; set a memory budget with --hardware or --memory",
             plan->hardware->name);
    return ok;
}

static bool run_proxy(Invocation *call, Error *error) {
    const char *out = call->options[OUT].value;
    Draft cluster = split_off_cluster(&call->draft);
    Recipe target = {0};
    Budget budget;
    Plan plan = {0};
    const bool ok =
        output_check(out, OUTPUT_RECIPE, error) &&
        draft_load(&call->draft, &call->recipe, call->notes, error) &&
        draft_load(&cluster, &target, NULL, error) &&
        read_budget(&budget, &call->hardware, &target, call->options, call->notes, error) &&
        proxy_find(&plan, &call->draft, &budget, error) && report(call->console, &plan, out, error);
    plan_free(&plan);
    recipe_free(&target);
    draft_free(&cluster);
    return ok;
}

const Command PROXY_COMMAND = {
    .name = "proxy",
    .summary = "Scale a model down to a budget, and print the smaller recipe",
    .details = "With no budget, the proxy is sized to fit this machine. Settings on the command "
               "line are never scaled down.",
    .flags = TAKES_RECIPE,
    .options =
        {[PARAMETERS] = {"--parameters", "N", "the maximum parameter count, such as 50B or 100M"},
         [MEMORY] = {"--memory", "SIZE",
                     "the memory budget of each GPU, or of all CPU ranks together, such as 8GiB"},
         [HARDWARE] = {"--hardware", "NAME",
                       "the proxy must fit the devices of this hardware profile",
                       "cluster.hardware"},
         [DEVICES] = {"--devices", "N", "the number of devices that run the proxy (default: 1)",
                      "cluster.devices"},
         [OUT] = {"--out", "FILE", "write the recipe to FILE"}},
    .run = run_proxy,
};
