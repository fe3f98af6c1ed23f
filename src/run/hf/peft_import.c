#include "run/hf/peft_import.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/json.h"
#include "config/hub_name.h"
#include "run/hf/inventory.h"

const char PEFT_CONFIG[] = "adapter_config.json", PEFT_WEIGHTS[] = "adapter_model.safetensors",
           PEFT_PREFIX[] = "base_model.model.";

static const char EXPERTS[] = ".mlp.experts", BASE_LAYER[] = ".base_layer";

enum { PEFT_DEFAULT_SIZE = 8, MAX_LORA_RANK = 1 << 16 };

static pcre2_code *compile(const char *pattern) {
    return pcre2_compile((const uint8_t *)pattern, PCRE2_ZERO_TERMINATED,
                         PCRE2_ANCHORED | PCRE2_ENDANCHORED, &(int){0}, &(size_t){0}, NULL);
}

static bool matches_whole(const char *pattern, const char *name) {
    pcre2_code *code = compile(pattern);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    const bool found = code && pcre2_match(code, (const uint8_t *)name, PCRE2_ZERO_TERMINATED, 0, 0,
                                           match, NULL) >= 0;
    pcre2_match_data_free(match);
    pcre2_code_free(code);
    return found;
}

static bool is_pattern(const char *pattern) {
    pcre2_code *code = compile(pattern);
    const bool compiled = code;
    pcre2_code_free(code);
    return compiled;
}

static bool is_disabled(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_object(value) && !json_object_size(value)) ||
           (json_is_array(value) && !json_array_size(value));
}

static bool is_among(const char *word, const char *const *words) {
    while (*words && !(word && strcasecmp(word, *words) == 0))
        words++;
    return *words;
}

#define IS_AMONG(word, ...) is_among(word, (const char *const[]){__VA_ARGS__, NULL})

static bool is_rank(const json_t *value) {
    return json_integer_value(value) > 0 && json_integer_value(value) <= MAX_LORA_RANK;
}

static bool is_pattern_table(json_t *table, bool of_ranks) {
    bool ok = is_disabled(table) || json_is_object(table);
    const char *pattern;
    json_t *value;
    json_object_foreach (table, pattern, value)
        ok = ok && is_pattern(pattern) && (of_ranks ? is_rank(value) : json_is_number(value));
    return ok;
}

// A key that is not listed here enables a variant such as DoRA, or comes from a later PEFT release,
// so it must be null, false or empty.
static bool is_supported(const char *key, json_t *value) {
    const char *text = json_string_value(value);
    if (IS_AMONG(key, "auto_mapping", "base_model_name_or_path", "ensure_weight_tying",
                 "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern", "lora_dropout",
                 "megatron_core", "modules_to_save", "peft_type", "peft_version",
                 "qalora_group_size", "revision", "runtime_config", "task_type"))
        return true;
    if (IS_AMONG(key, "r"))
        return is_rank(value);
    if (IS_AMONG(key, "lora_alpha"))
        return json_is_number(value);
    if (IS_AMONG(key, "rank_pattern", "alpha_pattern"))
        return is_pattern_table(value, IS_AMONG(key, "rank_pattern"));
    if (IS_AMONG(key, "target_modules", "exclude_modules", "target_parameters"))
        return is_disabled(value) || json_is_array(value) || (text && is_pattern(text));
    if (IS_AMONG(key, "layers_to_transform"))
        return is_disabled(value) || json_is_array(value) || json_is_integer(value);
    if (IS_AMONG(key, "use_rslora"))
        return is_disabled(value) || json_is_true(value);
    if (IS_AMONG(key, "bias")) // the model's linear layers have no bias
        return IS_AMONG(text, "none", "lora_only");
    if (IS_AMONG(key, "init_lora_weights")) // PiSSA and others change the base weights
        return json_is_boolean(value) || IS_AMONG(text, "gaussian", "eva", "orthogonal");
    return is_disabled(value);
}

// Reports every key that makes the adapter more than a low-rank change to the weights.
static bool adapter_config_check(json_t *config, Error *error) {
    const char *type = json_get_string(config, "peft_type");
    if (!IS_AMONG(type, "LORA"))
        return fail_input(error, "peft_type must be LORA, not %s", type ? type : "null");
    Error problems = {0};
    const char *key;
    json_t *value;
    json_object_foreach (config, key, value) {
        char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
        if (!is_supported(key, value))
            problems_add_input(&problems, "%s=%.100s is not supported", key, text);
        free(text);
    }
    return problems_check(&problems, error);
}

// As in PEFT, a string is a regex for the whole name, and a list holds suffixes of names.
static bool selects(const json_t *names, const char *name) {
    if (json_is_string(names))
        return matches_whole(json_string_value(names), name);
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *end = json_string_value(json_array_get(names, i));
        if (end && ends_with(name, end) &&
            (strlen(name) == strlen(end) || name[strlen(name) - strlen(end) - 1] == '.'))
            return true;
    }
    return false;
}

// If the config names no targets, PEFT picks them by model type, so any module is accepted.
static bool is_target(const json_t *config, const char *module) {
    const json_t *targets = json_object_get(config, "target_modules");
    return IS_AMONG(json_string_value(targets), "all-linear") || selects(targets, module) ||
           (is_disabled(targets) && is_disabled(json_object_get(config, "target_parameters")));
}

static bool is_in_layers(const json_t *layers, const char *module) {
    const int64_t layer = name_layer(module, NULL);
    bool found =
        is_disabled(layers) || (json_is_integer(layers) && json_integer_value(layers) == layer);
    for (size_t i = 0; i < json_array_size(layers); i++)
        found |= json_integer_value(json_array_get(layers, i)) == layer;
    return found;
}

static bool adapter_targets_module(const json_t *config, const char *module) {
    return is_target(config, module) &&
           !selects(json_object_get(config, "exclude_modules"), module) &&
           is_in_layers(json_object_get(config, "layers_to_transform"), module);
}

// `module` is the name by which target_modules selected this parameter before transformers 5. PEFT
// does not apply exclude_modules to parameters.
static bool adapter_targets_parameter(const json_t *config, const char *parameter,
                                      const char *module) {
    return selects(json_object_get(config, "target_parameters"), parameter) ||
           is_target(config, module);
}

// Returns r or lora_alpha for the module `name`. The first pattern in `table` that matches the end
// of the name overrides the config's global value.
static double module_setting(const json_t *config, const char *key, const char *table,
                             const char *name) {
    const char *pattern;
    json_t *value;
    json_object_foreach (json_object_get(config, table), pattern, value) {
        char *whole = string_format("(.*\\.)?(%s)", pattern);
        const bool found = matches_whole(whole, name);
        free(whole);
        if (found)
            return json_number_value(value);
    }
    value = json_object_get(config, key);
    return value ? json_number_value(value) : PEFT_DEFAULT_SIZE;
}

typedef struct {
    int64_t rank;
    double scale;
} LoraSize;

static LoraSize adapter_size(const json_t *config, const char *name) {
    const double rank = module_setting(config, "r", "rank_pattern", name),
                 alpha = module_setting(config, "lora_alpha", "alpha_pattern", name);
    return (LoraSize){(int64_t)rank,
                      alpha /
                          (is_disabled(json_object_get(config, "use_rslora")) ? rank : sqrt(rank))};
}

static bool strip(TensorName *name, const char *end) {
    const bool found = ends_with(name->text, end);
    if (found)
        name->text[strlen(name->text) - strlen(end)] = '\0';
    return found;
}

// transformers 5 fuses all of a layer's experts into two parameters, gate_up_proj and down_proj.
typedef struct {
    int64_t expert; // -1 if the weight is not a routed expert's
    TensorName parameter;
    TensorName module; // the name in target_modules, without the expert's number
} FusedExpert;

static FusedExpert fused_of(const char *weight) {
    FusedExpert fused = {name_expert(weight)};
    if (fused.expert < 0)
        return fused;
    TensorName experts = tensor_name("%s", weight);
    char *number = strstr(experts.text, EXPERTS);
    if (!number)
        return (FusedExpert){-1};
    number[strlen(EXPERTS)] = '\0';
    const bool is_down = strstr(weight, ".down_proj.");
    fused.parameter = tensor_name("%s%s", experts.text, is_down ? ".down_proj" : ".gate_up_proj");
    fused.module = tensor_name("%s%s", experts.text,
                               is_down                       ? ".down_proj"
                               : strstr(weight, ".up_proj.") ? ".up_proj"
                                                             : ".gate_proj");
    return fused;
}

static bool targets_experts(const PeftAdapter *adapter, const FusedExpert *fused) {
    return adapter_targets_parameter(adapter->config, fused->parameter.text, fused->module.text);
}

// Returns the entry of `adapter->changes` for a weight or parameter, creating it if needed.
static json_t *change_of(PeftAdapter *adapter, const char *name) {
    if (!json_object_get(adapter->changes, name))
        json_object_set_new(adapter->changes, name, json_object());
    return json_object_get(adapter->changes, name);
}

// Returns the name of expert 0's weight in the fused parameter that `module` adapts. PEFT wraps the
// experts module once per adapted parameter, and the wrapper of gate_up_proj is the innermost.
static TensorName fused_weight(const PeftAdapter *adapter, TensorName module) {
    const bool is_inner = strip(&module, BASE_LAYER);
    const TensorName down = tensor_name("%s.0.down_proj.weight", module.text);
    const FusedExpert fused = fused_of(down.text);
    return !is_inner && targets_experts(adapter, &fused)
               ? down
               : tensor_name("%s.0.gate_proj.weight", module.text);
}

static bool add_lora_matrix(PeftAdapter *adapter, const Archive *model, TensorName module,
                            const char *role, const char *tensor, Error *error) {
    TensorName outer = module;
    strip(&outer, BASE_LAYER);
    const bool is_fused = ends_with(outer.text, EXPERTS);
    const TensorName weight =
        is_fused ? fused_weight(adapter, module) : tensor_name("%s.weight", module.text);
    const FusedExpert fused = fused_of(weight.text);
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
    static const char *const MATRICES[][2] = {{".lora_A.weight", "a"},
                                              {".lora_B.weight", "b"},
                                              {".lora_embedding_A", "a"},
                                              {".lora_embedding_B", "b"}};
    TensorName name =
        tensor_name("%s", tensor + (starts_with(tensor, PEFT_PREFIX) ? strlen(PEFT_PREFIX) : 0));
    for (size_t i = 0; i < COUNT_OF(MATRICES); i++) {
        if (strip(&name, MATRICES[i][0]))
            return add_lora_matrix(adapter, model, name, MATRICES[i][1], tensor, error);
    }
    if (strip(&name, ".base_layer.weight"))
        name = tensor_name("%s.weight", name.text);
    if (!archive_has(model, name.text))
        return fail_input(error, "%s is neither a LoRA matrix nor one of the model's weights",
                          tensor);
    json_object_set_new(change_of(adapter, name.text), "replacement", json_string(tensor));
    return true;
}

// For an adapter on the hub, transformers loads the weights from base_model_name_or_path. If that
// names another repository, the weights in this one may already have the adapter merged in.
static bool check_base(const PeftAdapter *adapter, const ModelFolder *folder, Error *error) {
    const char *base = json_get_string(adapter->config, "base_model_name_or_path");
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
                      ArchiveTensor **tensor, Error *error) {
    const char *name = json_get_string(change, role);
    return !name || (*tensor = archive_find(&adapter->tensors, name, error));
}

// With n experts, each expert has `rank` rows of A and every n-th column of B. Its gate and up
// projections share A's rows and B's columns, and each projection takes half of B's rows.
static bool lay_out_fused(const PeftAdapter *adapter, const ArchiveTensor *weight,
                          const FusedExpert *fused, AdapterChange *change) {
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

// PEFT fuses the per-expert A and B matrices when it loads them, which preserves their scale only
// if the scale is the plain lora_alpha / r.
static bool keeps_scale_when_fused(const PeftAdapter *adapter, const FusedExpert *fused,
                                   LoraSize size) {
    const double scale = adapter_size(adapter->config, fused->parameter.text).scale;
    return scale == size.scale && (ends_with(fused->parameter.text, ".down_proj") ||
                                   !json_is_true(json_object_get(adapter->config, "use_rslora")));
}

static bool lay_out_plain(const PeftAdapter *adapter, const ArchiveTensor *weight,
                          const FusedExpert *fused, AdapterChange *change) {
    TensorName key = tensor_name("%s", weight->name);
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

bool adapter_find(PeftAdapter *adapter, const ArchiveTensor *weight, AdapterChange *change,
                  Error *error) {
    *change = (AdapterChange){0};
    const FusedExpert fused = fused_of(weight->name);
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
           fail_input(
               error,
               "%s: the adapter of %s does not match that weight or the rank and scale in %s",
               adapter->tensors.folder.name, weight->name, PEFT_CONFIG);
}
