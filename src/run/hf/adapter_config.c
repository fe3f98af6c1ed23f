#include "run/hf/adapter_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <stdlib.h>
#include <strings.h>

#include "base/json.h"
#include "run/hf/tensor_names.h"

enum { PEFT_DEFAULT_R_AND_ALPHA = 8, MAX_LORA_RANK = 1 << 16 };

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

// Whether Moxie supports this value of a key of adapter_config.json. The keys in the first list may
// have any value. A key that is not listed at all either enables a variant such as DoRA, or comes
// from a later PEFT release, so it must be null, false or empty.
static bool is_supported(const char *key, json_t *value) {
    const char *text = json_string_value(value);
    if (IS_AMONG(key, "auto_mapping", "base_model_name_or_path", "ensure_weight_tying",
                 "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern", "lora_dropout",
                 "megatron_core", "modules_to_save", "modules_to_tie", "target_modules_to_tie",
                 "peft_type", "peft_version", "qalora_group_size", "revision", "runtime_config",
                 "task_type"))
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
    if (IS_AMONG(key, "trainable_token_indices"))
        return is_disabled(value) || json_is_array(value) || json_is_object(value);
    if (IS_AMONG(key, "use_rslora"))
        return is_disabled(value) || json_is_true(value);
    if (IS_AMONG(key, "bias")) // trained biases are saved whole
        return IS_AMONG(text, "none", "lora_only", "all");
    if (IS_AMONG(key, "init_lora_weights")) // PiSSA and others change the base weights
        return json_is_boolean(value) || IS_AMONG(text, "gaussian", "eva", "orthogonal");
    return is_disabled(value);
}

bool adapter_config_check(json_t *config, Error *error) {
    const char *type = json_get_string(config, "peft_type");
    if (!IS_AMONG(type, "LORA"))
        return fail_input(error, "peft_type must be LORA, not %s", type ? type : "null");
    Error problems = {0};
    const char *key;
    json_t *value;
    json_object_foreach (config, key, value) {
        char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
        if (!is_supported(key, value))
            problems_add_input(&problems, "%s=%.100s%s is not supported", key, text,
                               IS_AMONG(key, "use_dora") ? " (DoRA)" : "");
        free(text);
    }
    return problems_check(&problems, error);
}

// Whether `names`, the value of a key such as target_modules, selects the name. As in PEFT, a
// string is a regex for the whole name, and a list holds suffixes of names.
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
    const int64_t layer = name_layer(name_unwrapped(module).text, NULL);
    bool found =
        is_disabled(layers) || (json_is_integer(layers) && json_integer_value(layers) == layer);
    for (size_t i = 0; i < json_array_size(layers); i++)
        found |= json_integer_value(json_array_get(layers, i)) == layer;
    return found;
}

bool adapter_targets_module(const json_t *config, const char *module) {
    return is_target(config, module) &&
           !selects(json_object_get(config, "exclude_modules"), module) &&
           is_in_layers(json_object_get(config, "layers_to_transform"), module);
}

bool adapter_targets_parameter(const json_t *config, const char *parameter, const char *module) {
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
    return value ? json_number_value(value) : PEFT_DEFAULT_R_AND_ALPHA;
}

LoraSize adapter_size(const json_t *config, const char *name) {
    const double rank = module_setting(config, "r", "rank_pattern", name),
                 alpha = module_setting(config, "lora_alpha", "alpha_pattern", name);
    return (LoraSize){(int64_t)rank, is_disabled(json_object_get(config, "use_rslora"))
                                         ? alpha
                                         : alpha * sqrt(rank)};
}

json_t *adapter_token_indices(const json_t *config, const char *module) {
    json_t *all = json_object_get(config, "trainable_token_indices"), *ids;
    const char *end;
    json_object_foreach (all, end, ids) {
        if (ends_with(module, end))
            return ids;
    }
    return json_is_array(all) && ends_with(module, "embed_tokens") ? all : NULL;
}

bool adapter_saves_module(const json_t *config, const char *module) {
    const json_t *ends = json_object_get(config, "modules_to_save");
    bool found = false;
    for (size_t i = 0; i < json_array_size(ends); i++) {
        const char *end = json_string_value(json_array_get(ends, i));
        found |= end && ends_with(module, end);
    }
    return found;
}
