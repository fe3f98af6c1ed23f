#include "config/config_keys.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "config/recipe.h"
#include "config/shipped.h"

// A value that is null or empty gives way to another spelling's, or to the default.
static json_t *given(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) || (json_is_object(value) && !json_object_size(value)) ? NULL
                                                                                      : value;
}

// No setting takes an object, so one that is not empty becomes a text that it refuses.
static void put(json_t *settings, const char *key, json_t *value) {
    if (json_object_size(value))
        json_object_set_new(settings, key, json_string("{...}"));
    else if (value && !json_is_object(value))
        json_object_set(settings, key, value);
}

// Unlike a recipe's, these keys are exact in their letter case.
static const char *name_in_config(const Setting *s, const char *section) {
    const char *name = name_in_section(s->key, section);
    return name && !strchr(name, '.') && strcmp(name, "config") != 0 && strcmp(name, "weights") != 0
               ? name
               : NULL;
}

static void put_section(json_t *settings, const json_t *object, const char *section) {
    for (const Setting *s = SETTINGS; s->key; s++) {
        const char *name = name_in_config(s, section);
        if (name)
            put(settings, name, json_object_get(object, name));
    }
}

// rope_scaling replaces rope_parameters whole. A key in that section beats the same key at the top
// level, except for original_max_position_embeddings.
static json_t *rope_settings(const json_t *config) {
    json_t *scaling = given(config, "rope_scaling"),
           *section = scaling ? scaling : given(config, "rope_parameters");
    if (section && !json_is_object(section))
        return json_incref(section);
    json_t *rope = json_object();
    put(rope, "rope_theta", given(config, "rope_theta"));
    put(rope, "partial_rotary_factor", given(config, "partial_rotary_factor"));
    put(rope, "rope_type", given(section, "type"));
    put_section(rope, section, "model.rope_parameters");
    put(rope, "original_max_position_embeddings",
        given(config, "original_max_position_embeddings"));
    const char *key;
    json_t *value;
    json_object_foreach (section, key, value) {
        if (json_object_size(value)) // parameters for one type of layer
            put(rope, "rope_type", value);
    }
    for (const char *const *beta = (const char *[]){"beta_fast", "beta_slow", NULL}; *beta;
         beta++) {
        const json_t *number = given(rope, *beta);
        if (!number || (json_is_number(number) && json_number_value(number) == 0))
            json_object_del(rope, *beta);
    }
    return rope;
}

static void put_aliases(json_t *settings, const json_t *config, ModelType type) {
    if (type == DEEPSEEK_V2 || type == GLM_MOE_DSA || type == DEEPSEEK_V32)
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

// GLM's publisher, Megatron and Moxie all write topk_method, which transformers' classes for GLM do
// not have. So a config of transformers' without it is that of a model that began there.
static bool began_in_transformers(const json_t *config) {
    return given(config, "transformers_version") && !given(config, "topk_method");
}

json_t *config_settings(const json_t *config, ModelType type) {
    json_t *settings = json_object();
    if (began_in_transformers(config))
        json_object_set_new(settings, "latent_norm_eps", json_real(TRANSFORMERS_LATENT_EPS));
    put_section(settings, config, "model");
    put_aliases(settings, config, type);
    json_object_set_new(settings, "rope_parameters", rope_settings(config));
    for (const char *const *flag = (const char *[]){"rope_interleave", "norm_topk_prob", NULL};
         *flag; flag++) {
        if (json_is_null(json_object_get(settings, *flag)))
            json_object_set_new(settings, *flag, json_false());
    }
    return settings;
}

json_t *config_unknown_keys(json_t *config) {
    static const char *const OTHER_NAMES[] = {
        "num_experts",           "num_local_experts",
        "num_mtp_layers",        "rope_parameters",
        "rope_scaling",          "rope_theta",
        "partial_rotary_factor", "original_max_position_embeddings",
    };
    json_t *rest = config ? json_copy(config) : json_object();
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (name_in_config(s, "model"))
            json_object_del(rest, name_in_config(s, "model"));
    }
    for (size_t i = 0; i < COUNT_OF(OTHER_NAMES); i++)
        json_object_del(rest, OTHER_NAMES[i]);
    for (const char *const *inert = INERT_MODEL_KEYS; *inert; inert++)
        json_object_del(rest, *inert);
    return rest;
}
