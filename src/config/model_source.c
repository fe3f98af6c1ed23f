#include "config/model_source.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "config/shipped.h"
#include "config/stored_run.h"

const char *const IGNORED_MODEL_KEYS[] = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "chunk_size_feed_forward",
    "compression_config",
    "dtype",
    "ep_size",
    "id2label",
    "index_share_for_mtp_iteration",
    "is_encoder_decoder",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pretraining_tp",
    "problem_type",
    "quantization_config",
    "return_dict",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
    "use_cache",
    NULL,
};

// Returns the value of `key`, or NULL if it is absent, null or an empty object. In all three cases,
// an alias of the key or its default then applies.
static json_t *given(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) || (json_is_object(value) && !json_object_size(value)) ? NULL
                                                                                      : value;
}

// Stores `value` under `key`, unless it is NULL or an empty object. No setting accepts an object,
// so any other object is stored as the string "{...}", which validation later refuses.
static void put(json_t *settings, const char *key, json_t *value) {
    if (json_object_size(value))
        json_object_set_new(settings, key, json_string("{...}"));
    else if (value && !json_is_object(value))
        json_object_set(settings, key, value);
}

// Returns the name that a setting directly inside `section` has in a config.json, or NULL if it has
// none. Keys in a config.json are case-sensitive, whereas keys in a recipe are not.
static const char *name_in_config(const Setting *s, const char *section) {
    const char *name = name_in_section(s->key, section);
    return name && !strchr(name, '.') && strcmp(name, "config") != 0 && strcmp(name, "weights") != 0
               ? name
               : NULL;
}

static void put_section(json_t *settings, const json_t *object, const char *section,
                        ModelType type) {
    for (const Setting *s = SETTINGS; s->key; s++) {
        const char *name = name_in_config(s, section);
        if (name && (setting_applies_to(s, type) || s->flags & ALWAYS_READ))
            put(settings, name, json_object_get(object, name));
    }
}

// rope_scaling, if present, is used instead of rope_parameters. A key in the section that is used
// overrides the same key at the top level, except for original_max_position_embeddings.
static json_t *rope_settings(const json_t *config, ModelType type) {
    json_t *scaling = given(config, "rope_scaling"),
           *section = scaling ? scaling : given(config, "rope_parameters");
    if (section && !json_is_object(section))
        return json_incref(section);
    json_t *rope = json_object();
    put(rope, "rope_theta", given(config, "rope_theta"));
    // In transformers, a null here rotates the whole head, even where the type's default is 0.5.
    if (json_is_null(json_object_get(config, "partial_rotary_factor")))
        json_object_set_new(rope, "partial_rotary_factor", json_real(1));
    put(rope, "partial_rotary_factor", given(config, "partial_rotary_factor"));
    put(rope, "rope_type", given(section, "type"));
    put_section(rope, section, "model.rope_parameters", type);
    put(rope, "original_max_position_embeddings",
        given(config, "original_max_position_embeddings"));
    const char *key;
    json_t *value;
    json_object_foreach (section, key, value) {
        // A nested object gives one type of layer its own RoPE, which Moxie does not support.
        // Storing the object as rope_type makes validation refuse it.
        if (json_object_size(value))
            put(rope, "rope_type", value);
    }
    // transformers uses the default for a beta_fast or beta_slow that is null or 0.
    for (const char *const *beta = (const char *[]){"beta_fast", "beta_slow", NULL}; *beta;
         beta++) {
        const json_t *number = given(rope, *beta);
        if (!number || (json_is_number(number) && json_number_value(number) == 0))
            json_object_del(rope, *beta);
    }
    return rope;
}

// Reads the other names that transformers accepts for a setting, which depend on the model type. A
// later put() overrides an earlier one.
static void put_aliases(json_t *settings, const json_t *config, ModelType type) {
    if (!model_type_is_among(type, MOE_TYPES))
        return;
    if (type == QWEN3_MOE) { // transformers reads only this type's own names for these settings
        json_object_del(settings, "n_routed_experts");
        json_object_del(settings, "mlp_layer_types");
        put(settings, "aux_loss_alpha", given(config, "router_aux_loss_coef"));
    }
    if (type == DEEPSEEK_V2 || type == QWEN3_MOE || model_type_is_among(type, INDEXER_TYPES))
        put(settings, "n_routed_experts", given(config, "num_experts"));
    if (type != DEEPSEEK_V2)
        put(settings, "n_routed_experts", given(config, "num_local_experts"));
    if (type == GLM4_MOE_LITE)
        put(settings, "qk_rope_head_dim", given(config, "head_dim"));
    if (!given(config, "num_nextn_predict_layers"))
        put(settings, "num_nextn_predict_layers", given(config, "num_mtp_layers"));
    json_t *pattern = given(config, "index_topk_pattern");
    if (json_is_array(pattern)) {
        json_object_del(settings, "index_topk_pattern");
        if (!given(config, "indexer_types"))
            put(settings, "indexer_types", pattern);
    }
}

// Whether the model was created in transformers, and so was trained with TRANSFORMERS_LATENT_EPS.
// The configs from GLM's publisher, Megatron and Moxie all have topk_method, but transformers' GLM
// classes do not write that key. A config that transformers saved without it cannot have come from
// one of the others.
static bool began_in_transformers(const json_t *config) {
    return given(config, "transformers_version") && !given(config, "topk_method");
}

json_t *config_text_model(json_t *config) {
    const char *type = json_get_string(config, "model_type");
    json_t *text = json_object_get(config, "text_config");
    return type && strcmp(type, "kimi_k25") == 0 && json_is_object(text) ? text : config;
}

json_t *config_settings(const json_t *config, ModelType type) {
    static const char *const FALSE_IF_NULL[] = {
        "rope_interleave", "norm_topk_prob", "tie_word_embeddings", "attention_bias",
        "mlp_bias",        "use_qk_norm",    "use_sliding_window"};
    json_t *settings = json_object();
    if (model_type_is_among(type, MLA_TYPES) && began_in_transformers(config))
        json_object_set_new(settings, "latent_norm_eps", json_real(TRANSFORMERS_LATENT_EPS));
    put_section(settings, config, "model", type);
    put_aliases(settings, config, type);
    json_object_set_new(settings, "rope_parameters", rope_settings(config, type));
    if (json_get_integer(settings, "pad_token_id") < 0) // early Llama configs use -1 for none
        json_object_del(settings, "pad_token_id");
    for (size_t i = 0; i < COUNT_OF(FALSE_IF_NULL); i++) {
        if (json_is_null(json_object_get(settings, FALSE_IF_NULL[i])))
            json_object_set_new(settings, FALSE_IF_NULL[i], json_false());
    }
    return settings;
}

json_t *config_unknown_keys(json_t *config) {
    static const char *const OTHER_NAMES[] = {
        "num_experts",           "num_local_experts",
        "num_mtp_layers",        "rope_parameters",
        "rope_scaling",          "rope_theta",
        "partial_rotary_factor", "original_max_position_embeddings",
        "router_aux_loss_coef",
    };
    json_t *rest = config ? json_copy(config) : json_object();
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (name_in_config(s, "model"))
            json_object_del(rest, name_in_config(s, "model"));
    }
    for (size_t i = 0; i < COUNT_OF(OTHER_NAMES); i++)
        json_object_del(rest, OTHER_NAMES[i]);
    for (const char *const *ignored = IGNORED_MODEL_KEYS; *ignored; ignored++)
        json_object_del(rest, *ignored);
    return rest;
}

// If `key` is `head`, or starts with `head` and a dot, returns the rest of `key`. Otherwise NULL.
static const char *after_prefix(const char *key, const char *head) {
    const size_t length = strlen(head);
    return strncasecmp(key, head, length) == 0 && (!key[length] || key[length] == '.')
               ? key + length
               : NULL;
}

bool model_key_is_ignored(const char *key) {
    const char *name = name_in_section(key, "model");
    for (const char *const *ignored = IGNORED_MODEL_KEYS; name && *ignored; ignored++) {
        if (after_prefix(name, *ignored))
            return true;
    }
    return false;
}

void model_config_normalize_keys(Entries *entries) {
    static const char *const SPELLINGS[][2] = {
        {"model.rope_scaling", "model.rope_parameters"},
        {"model.rope_parameters.type", "model.rope_parameters.rope_type"},
        {"model.rope_theta", "model.rope_parameters.rope_theta"},
        {"model.partial_rotary_factor", "model.rope_parameters.partial_rotary_factor"},
        {"model.num_experts", "model.n_routed_experts"},
        {"model.num_local_experts", "model.n_routed_experts"},
        {"model.num_mtp_layers", "model.num_nextn_predict_layers"},
        {"model.router_aux_loss_coef", "model.aux_loss_alpha"},
    };
    for (size_t i = 0; i < entries->count; i++) {
        Entry *entry = &entries->items[i];
        for (size_t j = 0; j < COUNT_OF(SPELLINGS); j++) {
            const char *rest = after_prefix(entry->key, SPELLINGS[j][0]);
            if (rest) {
                char *key = string_format("%s%s", SPELLINGS[j][1], rest);
                free(entry->key);
                entry->key = key;
            }
        }
        // Setting the whole section to null turns off the RoPE scaling of the model's config.
        if (strcasecmp(entry->key, "model.rope_parameters") == 0 && !entry->values.count) {
            free(entry->key);
            entry->key = string_copy("model.rope_parameters.rope_type");
            string_list_add(&entry->values, "default");
        }
    }
}

void model_config_add_defaults(Entries *entries) {
    const char *name = entry_scalar(entries_find(entries, "model.model_type"));
    const int type = name ? choice_index(MODEL_TYPE_CHOICES, name) : -1;
    Error error;
    if (type >= 0)
        REQUIRE(entries_add_yaml(entries, MODEL_TYPES[type].defaults, name, "model.",
                                 SOURCE_DEFAULT, &error));
}

// A preset may start with `extends: OTHER`, and then holds only what differs.
// NOLINTNEXTLINE(misc-no-recursion): it recurses only over the built-in presets
static void add_preset(Entries *entries, const ShippedFile *preset) {
    Error error;
    Entries own = {0};
    REQUIRE(
        entries_add_yaml(&own, preset->text, preset->name, "model.", SOURCE_MODEL_CONFIG, &error));
    const Entry *extends = entries_find(&own, "model.extends");
    if (extends)
        add_preset(entries, shipped_find(SHIPPED_PRESETS, entry_scalar(extends)));
    entries_merge(entries, &own, extends);
}

// The file may be 16 MiB, which is generous for the limit on its number of values, because a
// quantization_config may list the long name of every tensor.
json_t *config_json_read(const char *path, Error *error) {
    char *text = text_read(path, 16 << 20, error);
    json_t *config = text ? json_object_parse(text, path, 4 << 20, error) : NULL;
    free(text);
    return config;
}

// The type is read first, so that an unsupported architecture is reported as such.
static bool read_type(Entries *entries, const json_t *config, const char *path, ModelType *type,
                      Error *error) {
    const char *name = json_get_string(config, "model_type");
    if (!name)
        return fail_input(error, "%s has no model_type, so it is not a model's config.json", path);
    const Setting *setting = setting_find(SETTINGS, "model.model_type");
    entries_add_value(entries, setting->key, name, SOURCE_MODEL_CONFIG, path);
    Recipe recipe = {0};
    const bool ok = setting_assign(setting, &recipe, entries_find(entries, setting->key), error);
    *type = recipe.model.model_type;
    return ok;
}

static bool add_config_file(Entries *entries, const char *path, Error *error) {
    json_t *file = config_json_read(path, error), *config = config_text_model(file),
           *settings = NULL;
    ModelType type;
    const bool ok = config && read_type(entries, config, path, &type, error) &&
                    entries_add_json(entries, settings = config_settings(config, type), path,
                                     "model.", SOURCE_MODEL_CONFIG, error);
    json_decref(settings);
    json_decref(file);
    return ok;
}

// Appends the model settings of a run, except model.config and model.weights.
static bool add_run(Entries *entries, const char *folder, Error *error) {
    Entries stored = {0};
    const bool ok = stored_run_read(&stored, folder, SOURCE_MODEL_CONFIG, error);
    for (size_t i = 0; ok && i < stored.count; i++) {
        const Entry *entry = &stored.items[i];
        if (after_prefix(entry->key, "model") && !after_prefix(entry->key, "model.config") &&
            !after_prefix(entry->key, "model.weights"))
            entries_add_copy(entries, entry, SOURCE_MODEL_CONFIG);
    }
    entries_free(&stored);
    return ok;
}

bool model_config_read(Entries *entries, const char *name, Error *error) {
    char *path = path_absolute(name), *inside = string_format("%s/config.json", path);
    const ShippedFile *preset = shipped_find(SHIPPED_PRESETS, name);
    bool ok = true;
    if (preset) // a folder with a preset's name must be given as ./NAME
        add_preset(entries, preset);
    else if (folder_is_run(path))
        ok = add_run(entries, path, error);
    else if (!path_exists(inside) && folder_has(path, "adapter_config.json"))
        ok = fail_input(error, "%s has a PEFT adapter but no config.json; name it in model.weights",
                        path);
    else if (path_exists(path) || strchr(name, '/'))
        ok = add_config_file(entries, path_is_folder(path) ? inside : path, error);
    else
        ok = shipped_report_missing(SHIPPED_PRESETS, "preset", name, error);
    free(inside);
    free(path);
    return ok;
}

// transformers ignores the four keys below and hard-codes their values, while other frameworks
// honor them. If a config.json has a value other than the hard-coded one, it is unclear which value
// the weights were trained with, so the user must choose.
static void check_keys_that_transformers_ignores(const ModelConfig *m, const Entries *entries,
                                                 Error *problems) {
    const char *weights = entry_scalar(entries_find(entries, "model.weights"));
    const ModelConfig read = model_as_transformers_reads(m);
    const struct {
        const char *key;
        bool differs;
    } keys[] = {
        {"model.rope_interleave", read.rope_interleave != m->rope_interleave},
        {"model.indexer_rope_interleave",
         read.indexer_rope_interleave != m->indexer_rope_interleave},
        {"model.scoring_func", read.scoring_func != m->scoring_func},
        {"model.topk_method", read.topk_method != m->topk_method},
    };
    for (size_t i = 0; weights && i < COUNT_OF(keys); i++) {
        const Entry *entry = entries_find(entries, keys[i].key);
        if (keys[i].differs && entry_scalar(entry) && entry->source == SOURCE_MODEL_CONFIG &&
            ends_with(entry->origin, ".json") && !folder_is_run(weights))
            problems_add_input(
                problems,
                "%s: transformers ignores %s=%s for this model_type, but other frameworks use it; "
                "set that key explicitly to the value that the weights were trained with",
                entry->origin, keys[i].key, entry_scalar(entry));
    }
}

bool model_config_resolve(ModelConfig *model, const Entries *entries, const Notes *notes,
                          Error *error) {
    Error problems = {0};
    check_keys_that_transformers_ignores(model, entries, &problems);
    model_config_derive(model, entries, notes, &problems);
    return problems_check(&problems, error);
}

// The shape checks read the model's integers, flags, lists and RoPE numbers. If one of those is
// invalid, the checks are skipped, since they would only report the same mistake in other words.
void model_config_add_problems(Recipe *recipe, const Entries *entries, Error *error) {
    for (const Setting *s = SETTINGS; s->key; s++) {
        const Entry *entry = entries_find(entries, s->key);
        const bool is_used =
            name_in_section(s->key, "model") && s->kind != SETTING_FIXED &&
            s->offset != offsetof(Recipe, model.rope_type) &&
            (s->kind != SETTING_REAL || name_in_section(s->key, "model.rope_parameters"));
        if (entry && is_used && !setting_assign(s, recipe, entry, &(Error){0}))
            return;
    }
    check_keys_that_transformers_ignores(&recipe->model, entries, error);
    model_config_derive(&recipe->model, entries, NULL, error);
}
