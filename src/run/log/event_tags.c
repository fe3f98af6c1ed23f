#include "run/log/event_tags.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "run/log/events.h"

// A layer's imbalance is its busiest expert's tokens over the mean.
static void add_expert_load(Summary *event, const StepMetrics *m) {
    double worst = 0, sum = 0;
    int64_t layers = 0, idle = 0;
    for (int64_t layer = 0; layer < m->moe_layers; layer++) {
        const int64_t *load = m->expert_load + layer * m->experts;
        int64_t most = 0, total = 0, unused = 0;
        for (int64_t e = 0; e < m->experts; e++) {
            most = max_i64(most, load[e]);
            total += load[e];
            unused += !load[e];
        }
        if (!total)
            continue;
        const double imbalance = (double)most * (double)m->experts / (double)total;
        char name[40];
        snprintf(name, sizeof name, "moe_layer_%02lld", (long long)layer);
        event_add_scalar(event, "imbalance", name, imbalance);
        worst = fmax(worst, imbalance);
        sum += imbalance;
        idle += unused;
        layers++;
    }
    if (!layers)
        return;
    event_add_scalar(event, "experts", "imbalance_max", worst);
    event_add_scalar(event, "experts", "imbalance_mean", per(sum, layers));
    event_add_scalar(event, "experts", "idle_share", per((double)idle, layers * m->experts));
}

static void add_numeric(Summary *event, json_t *layers, const char *operand, const char *measure) {
    double worst = 0, sum = 0;
    const char *layer;
    json_t *operands;
    json_object_foreach (layers, layer, operands) {
        const json_t *number = json_object_get(json_object_get(operands, operand), measure);
        const double value = json_is_number(number) ? json_number_value(number) : NAN;
        worst = value > worst || isnan(value) ? value : worst;
        sum += value;
    }
    char name[40];
    snprintf(name, sizeof name, "%s_%s_max", operand, measure);
    event_add_scalar(event, "mxfp8", name, worst);
    snprintf(name, sizeof name, "%s_%s_mean", operand, measure);
    event_add_scalar(event, "mxfp8", name, per(sum, (int64_t)json_object_size(layers)));
}

static void add_numerics(Summary *event, const char *numerics) {
    static const char *const OPERAND_KEYS[] = {"input", "weight", "gradient"};
    json_t *layers = json_loads(numerics, 0, NULL);
    for (size_t i = 0; json_object_size(layers) && i < COUNT_OF(OPERAND_KEYS); i++) {
        add_numeric(event, layers, OPERAND_KEYS[i], "underflow");
        add_numeric(event, layers, OPERAND_KEYS[i], "error");
    }
    json_decref(layers);
}

void tags_add_step(Bytes *buffer, const StepMetrics *m) {
    Summary event = event_begin(buffer, m->step);
    for (int i = 0; i < LOSS_COUNT; i++) {
        const NamedLoss loss = named_loss(&m->losses, i);
        event_add_scalar(&event, "loss", loss.name, loss.value);
    }
    if (m->validated)
        event_add_scalar(&event, "loss", "val_loss", m->val_loss);
    event_add_scalar(&event, "optimizer", "grad_norm", m->grad_norm);
    event_add_scalar(&event, "optimizer", "lr", m->lr);
    event_add_scalar(&event, "optimizer", "skipped_steps", (double)m->skipped_steps);
    event_add_scalar(&event, "speed", "step_time_s", m->step_time_s);
    event_add_scalar(&event, "speed", "tokens_per_s", m->tokens_per_s);
    event_add_scalar(&event, "speed", "model_tflops_per_device", m->model_tflops_per_device);
    event_add_scalar(&event, "use", "tokens", (double)m->tokens);
    event_add_scalar(&event, "use", "peak_bytes", (double)m->peak_bytes);
    event_add_scalar(&event, "use", "bytes_sent", (double)m->bytes_sent);
    add_expert_load(&event, m);
    if (m->numerics)
        add_numerics(&event, m->numerics);
    event_end(&event);
}

// Indented, each line is code in Markdown, whatever it holds.
void tags_add_recipe(Bytes *buffer, const Recipe *recipe, int64_t step) {
    char *yaml = recipe_to_yaml(recipe), *rest = yaml;
    Bytes text = {0};
    for (const char *line; (line = strsep(&rest, "\n\r"));) {
        bytes_append(&text, "\n    ", 5);
        bytes_append(&text, line, strlen(line));
    }
    bytes_append(&text, "", 1);
    Summary event = event_begin(buffer, step);
    event_add_text(&event, "recipe", text.data);
    event_end(&event);
    bytes_free(&text);
    free(yaml);
}
