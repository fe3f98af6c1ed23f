#include "run/hf/adapter.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "config/hub_name.h"
#include "run/hf/adapter_config.h"
#include "run/hf/inventory.h"
#include "run/hf/peft.h"

static const char EXPERTS[] = ".mlp.experts", BASE_LAYER[] = ".base_layer";

// Of a module, a parameter or a tensor. One that is cut short names nothing in the model.
typedef struct {
    char text[2 * NAME_SIZE];
} Name;

static Name joined(const char *start, const char *end) {
    Name name;
    snprintf(name.text, sizeof name.text, "%.*s%.*s", NAME_SIZE - 1, start, NAME_SIZE - 1, end);
    return name;
}

static bool strip(Name *name, const char *end) {
    const bool found = ends_with(name->text, end);
    if (found)
        name->text[strlen(name->text) - strlen(end)] = '\0';
    return found;
}

// transformers 5 keeps all of a layer's experts in two parameters, gate_up_proj and down_proj.
typedef struct {
    int64_t expert; // -1 for any other weight
    Name parameter;
    Name module; // as target_modules knows it, without the expert's number
} Fused;

static Fused fused_of(const char *weight) {
    Fused fused = {name_expert(weight)};
    if (fused.expert < 0)
        return fused;
    Name experts = joined(weight, "");
    char *number = strstr(experts.text, EXPERTS);
    if (!number)
        return (Fused){-1};
    number[strlen(EXPERTS)] = '\0';
    const bool is_down = strstr(weight, ".down_proj.");
    fused.parameter = joined(experts.text, is_down ? ".down_proj" : ".gate_up_proj");
    fused.module = joined(experts.text, is_down                       ? ".down_proj"
                                        : strstr(weight, ".up_proj.") ? ".up_proj"
                                                                      : ".gate_proj");
    return fused;
}

static bool targets_experts(const PeftAdapter *adapter, const Fused *fused) {
    return adapter_targets_parameter(adapter->config, fused->parameter.text, fused->module.text);
}

// The adapter's tensors for one weight or parameter, by their roles.
static json_t *change_of(PeftAdapter *adapter, const char *name) {
    if (!json_object_get(adapter->changes, name))
        json_object_set_new(adapter->changes, name, json_object());
    return json_object_get(adapter->changes, name);
}

// PEFT wraps the experts once for each parameter that it adapts, and gate_up_proj's is innermost.
static Name fused_weight(const PeftAdapter *adapter, Name module) {
    const bool is_inner = strip(&module, BASE_LAYER);
    const Name down = joined(module.text, ".0.down_proj.weight");
    const Fused fused = fused_of(down.text);
    return !is_inner && targets_experts(adapter, &fused)
               ? down
               : joined(module.text, ".0.gate_proj.weight");
}

static bool add_factor(PeftAdapter *adapter, const Archive *model, Name module, const char *role,
                       const char *tensor, Error *error) {
    Name outer = module;
    strip(&outer, BASE_LAYER);
    const bool is_fused = ends_with(outer.text, EXPERTS);
    const Name weight = is_fused ? fused_weight(adapter, module) : joined(module.text, ".weight");
    const Fused fused = fused_of(weight.text);
    if (!archive_has(model, weight.text))
        return fail_input(error, "%s is for a weight that the model does not have", tensor);
    const bool is_target =
        fused.expert >= 0 ? targets_experts(adapter, &fused)
        : ends_with(module.text, ".mlp.gate")
            ? adapter_targets_parameter(adapter->config, weight.text, module.text)
            : adapter_targets_module(adapter->config, module.text) ||
                  adapter_targets_parameter(adapter->config, weight.text, "");
    json_t *change = change_of(adapter, is_fused ? fused.parameter.text : weight.text);
    if (!is_target || json_object_get(change, role))
        return fail_input(error, "%s is for a module that %s does not target", tensor, PEFT_CONFIG);
    json_object_set_new(change, role, json_string(tensor));
    return true;
}

static bool add_tensor(PeftAdapter *adapter, const Archive *model, const char *tensor,
                       Error *error) {
    static const char *const FACTORS[][2] = {{".lora_A.weight", "a"},
                                             {".lora_B.weight", "b"},
                                             {".lora_embedding_A", "a"},
                                             {".lora_embedding_B", "b"}};
    Name name = joined(tensor + (starts_with(tensor, PEFT_PREFIX) ? strlen(PEFT_PREFIX) : 0), "");
    for (size_t i = 0; i < COUNT_OF(FACTORS); i++) {
        if (strip(&name, FACTORS[i][0]))
            return add_factor(adapter, model, name, FACTORS[i][1], tensor, error);
    }
    if (strip(&name, ".base_layer.weight"))
        name = joined(name.text, ".weight");
    if (!archive_has(model, name.text))
        return fail_input(error, "%s is neither a LoRA factor nor one of the model's weights",
                          tensor);
    json_object_set_new(change_of(adapter, name.text), "replacement", json_string(tensor));
    return true;
}

// For a name on the hub, transformers takes the weights from the model that the adapter names. This
// model's own may then have the adapter merged in already.
static bool check_base(const PeftAdapter *adapter, const ModelFolder *folder, Error *error) {
    const char *base =
        json_string_value(json_object_get(adapter->config, "base_model_name_or_path"));
    HubName own, other;
    return !folder->hub || !base || !hub_is_name(base) || !hub_name_parse(&other, base) ||
           !hub_name_parse(&own, folder->name) ||
           strcasecmp(own.repository, other.repository) == 0 ||
           fail_input(error, "it is for the weights of another model, %s", base);
}

bool adapter_open(PeftAdapter *adapter, Archive *model, Error *error) {
    *adapter = (PeftAdapter){0};
    ModelFolder *folder = &model->folder;
    char *config = NULL, *weights = NULL;
    bool ok = model_folder_find(folder, PEFT_CONFIG, &config, error);
    if (!config)
        return ok;
    adapter->changes = json_object();
    ok = (adapter->config = json_object_read(config, 16 << 20, error)) &&
         adapter_config_check(adapter->config, error) && check_base(adapter, folder, error) &&
         model_folder_require(folder, PEFT_WEIGHTS, &weights, error) &&
         archive_open_folder(&adapter->tensors, folder->path, NULL, error) &&
         archive_list(&adapter->tensors, PEFT_WEIGHTS, error);
    for (size_t i = 0; ok && i < adapter->tensors.tensor_count; i++)
        ok = add_tensor(adapter, model, adapter->tensors.tensors[i].name, error);
    free(weights);
    free(config);
    return ok || fail_within(error,
                             "cannot apply the PEFT adapter in %s (merge it with PEFT, or use a "
                             "folder without its %s)",
                             folder->name, PEFT_CONFIG);
}

void adapter_close(PeftAdapter *adapter) {
    archive_close(&adapter->tensors);
    json_decref(adapter->changes);
    json_decref(adapter->config);
    *adapter = (PeftAdapter){0};
}

static bool find_role(PeftAdapter *adapter, const json_t *change, const char *role,
                      Archived **tensor, Error *error) {
    const char *name = json_string_value(json_object_get(change, role));
    return !name || (*tensor = archive_find(&adapter->tensors, name, error));
}

// Each expert has `rank` rows of A, and every n-th column of B. Gate and up share those, and have
// half of B's rows each.
static bool lay_out_fused(const PeftAdapter *adapter, const Archived *weight, const Fused *fused,
                          AdapterChange *change) {
    const LoraSize size = adapter_size(adapter->config, fused->parameter.text);
    const int64_t rows = weight->shape.sizes[0], experts = change->a->shape.sizes[0] / size.rank,
                  parts = ends_with(fused->parameter.text, ".gate_up_proj") ? 2 : 1;
    change->layout = (LoraLayout){size.rank,
                                  (float)size.scale,
                                  fused->expert * size.rank,
                                  ends_with(fused->module.text, ".up_proj") ? rows : 0,
                                  fused->expert,
                                  experts};
    return fused->expert < experts &&
           shape_equal(change->a->shape,
                       (Shape){2, {experts * size.rank, weight->shape.sizes[1]}}) &&
           shape_equal(change->b->shape, (Shape){2, {parts * rows, experts * size.rank}});
}

// PEFT fuses a pair of factors for each expert as it loads them. That keeps their scale only if it
// is the plain lora_alpha / r.
static bool keeps_scale_when_fused(const PeftAdapter *adapter, const Fused *fused, LoraSize size) {
    const double scale = adapter_size(adapter->config, fused->parameter.text).scale;
    return scale == size.scale && (ends_with(fused->parameter.text, ".down_proj") ||
                                   !json_is_true(json_object_get(adapter->config, "use_rslora")));
}

static bool lay_out_plain(const PeftAdapter *adapter, const Archived *weight, const Fused *fused,
                          AdapterChange *change) {
    Name key = joined(weight->name, "");
    if (!adapter_targets_parameter(adapter->config, key.text, "") &&
        !ends_with(key.text, ".mlp.gate.weight"))
        strip(&key, ".weight");
    const LoraSize size = adapter_size(adapter->config, key.text);
    const bool is_transposed = ends_with(change->a->name, ".lora_embedding_A");
    change->layout =
        (LoraLayout){size.rank, (float)size.scale, .b_stride = 1, .is_transposed = is_transposed};
    return shape_equal(change->a->shape,
                       (Shape){2, {size.rank, weight->shape.sizes[!is_transposed]}}) &&
           shape_equal(change->b->shape,
                       (Shape){2, {weight->shape.sizes[is_transposed], size.rank}}) &&
           (fused->expert < 0 || keeps_scale_when_fused(adapter, fused, size));
}

bool adapter_find(PeftAdapter *adapter, const Archived *weight, AdapterChange *change,
                  Error *error) {
    *change = (AdapterChange){0};
    const Fused fused = fused_of(weight->name);
    const json_t *own = json_object_get(adapter->changes, weight->name),
                 *shared = json_object_get(adapter->changes, fused.parameter.text);
    if (!find_role(adapter, own, "replacement", &change->replacement, error) ||
        !find_role(adapter, shared ? shared : own, "a", &change->a, error) ||
        !find_role(adapter, shared ? shared : own, "b", &change->b, error))
        return false;
    if (change->replacement && !shape_equal(change->replacement->shape, weight->shape))
        return fail_input(error, "%s: %s has shape %s, but the model's has %s",
                          archive_path(&adapter->tensors, change->replacement),
                          change->replacement->name, format_shape(change->replacement->shape).text,
                          format_shape(weight->shape).text);
    return (!change->a && !change->b) ||
           (change->a && change->b && weight->shape.rank == 2 &&
            (shared ? lay_out_fused : lay_out_plain)(adapter, weight, &fused, change)) ||
           fail_input(error,
                      "%s: the adapter of %s does not fit that weight, or the rank and scale in %s",
                      adapter->tensors.folder.name, weight->name, PEFT_CONFIG);
}
