#include "checkpoint/config_file.h"

#include <stdlib.h>

static const char MODEL[] = "model.", ROPE[] = "model.rope_parameters.";

typedef struct {
    const Recipe *recipe;
    const Recipe *before; // what the source's config gives; NULL if this one is new
    json_t *json;
    const Notes *notes;
} Rewrite;

static bool is_stored(const Recipe *recipe, const Setting *s, const char *section) {
    return strncmp(s->key, section, strlen(section)) == 0 && !(s->flags & INPUT_ONLY) &&
           s->offset - offsetof(Recipe, model) < sizeof(ModelConfig) &&
           !recipe_unmet_need(recipe, s);
}

static json_t *item_to_json(const Setting *s, const char *text) {
    if (s->kind == SETTING_INTEGER || s->kind == SETTING_INTEGERS)
        return json_integer(strtoll(text, NULL, 10));
    if (s->kind == SETTING_REAL)
        return json_real(strtod(text, NULL));
    return s->kind == SETTING_FLAG ? json_boolean(strcmp(text, "true") == 0) : json_string(text);
}

static json_t *value_to_json(const Setting *s, const Recipe *recipe) {
    StringList values;
    const bool is_list = setting_values(s, recipe, &values);
    json_t *json = !values.count ? json_null()
                   : is_list     ? json_array()
                                 : item_to_json(s, values.items[0]);
    for (size_t i = 0; is_list && i < values.count; i++)
        json_array_append_new(json, item_to_json(s, values.items[i]));
    string_list_free(&values);
    return json;
}

static bool has_changed(const Rewrite *r, const char *key) {
    if (!r->before)
        return true;
    const Setting *s = setting_find(SETTINGS, key);
    json_t *now = value_to_json(s, r->recipe), *then = value_to_json(s, r->before);
    const bool changed = !json_equal(now, then);
    json_decref(now);
    json_decref(then);
    return changed;
}

static void set_integer(json_t *json, const char *key, int64_t value) {
    json_object_set_new(json, key, json_integer(value));
}

static void write_plain_keys(const Rewrite *r) {
    static const char *const OTHER_SPELLINGS[][2] = {
        {"model.n_routed_experts", "num_experts"},
        {"model.n_routed_experts", "num_local_experts"},
        {"model.num_nextn_predict_layers", "num_mtp_layers"},
        {"model.num_hidden_layers", "layer_types"},
    };
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (is_stored(r->recipe, s, MODEL) && !is_stored(r->recipe, s, ROPE) &&
            has_changed(r, s->key))
            json_object_set_new(r->json, s->key + strlen(MODEL), value_to_json(s, r->recipe));
    }
    for (size_t i = 0; i < COUNT_OF(OTHER_SPELLINGS); i++) {
        if (has_changed(r, OTHER_SPELLINGS[i][0]))
            json_object_del(r->json, OTHER_SPELLINGS[i][1]);
    }
    const ModelConfig *m = &r->recipe->model;
    if (has_changed(r, "model.num_attention_heads"))
        set_integer(r->json, "num_key_value_heads", m->num_attention_heads);
    if (has_changed(r, "model.qk_nope_head_dim") || has_changed(r, "model.qk_rope_head_dim")) {
        set_integer(r->json, "qk_head_dim", m->qk_nope_head_dim + m->qk_rope_head_dim);
        json_object_del(r->json, "head_dim");
    }
}

// A config in the older style stays in it, since its own code may read no other.
static void write_rope(const Rewrite *r) {
    json_t *rope = json_object();
    bool changed = false;
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (!is_stored(r->recipe, s, ROPE))
            continue;
        json_t *value = value_to_json(s, r->recipe);
        changed |= has_changed(r, s->key);
        if (!json_is_null(value))
            json_object_set_new(rope, s->key + strlen(ROPE), value);
    }
    if (changed && (!r->before || json_object_get(r->json, "rope_parameters"))) {
        json_object_set(r->json, "rope_parameters", rope);
        json_object_del(r->json, "rope_scaling");
        json_object_del(r->json, "rope_theta");
    } else if (changed) {
        json_object_set(r->json, "rope_theta", json_object_get(rope, "rope_theta"));
        json_object_set(rope, "type", json_object_get(rope, "rope_type"));
        json_object_del(rope, "rope_theta");
        json_object_del(rope, "rope_type");
        json_object_set(r->json, "rope_scaling",
                        r->recipe->model.rope_type == ROPE_YARN ? rope : json_null());
    }
    json_decref(rope);
}

static bool is_start_of(const IntegerList *start, const IntegerList *whole) {
    return start->count <= whole->count &&
           memcmp(start->items, whole->items, start->count * sizeof *start->items) == 0;
}

// Some readers go by the lists, and some by the rules that stand for them, so the two must agree.
static void write_layer_rules(const Rewrite *r) {
    const ModelConfig *m = &r->recipe->model;
    int64_t dense = 0, all_dense = 0;
    for (int64_t layer = 0; layer < m->num_hidden_layers; layer++) {
        all_dense += m->mlp_layer_types.items[layer] == MLP_DENSE;
        dense += all_dense == layer + 1;
    }
    if (has_changed(r, "model.mlp_layer_types"))
        set_integer(r->json, "first_k_dense_replace", dense);
    if (dense != all_dense)
        note(r->notes, "not all dense layers come first, so what loads this model must read "
                       "mlp_layer_types; transformers does not for DeepSeek-V2 and V3");
    if (!model_has_indexer(m) || !has_changed(r, "model.indexer_types"))
        return;
    const bool is_cut =
        r->before && is_start_of(&m->indexer_types, &r->before->model.indexer_types);
    const json_t *given = json_object_get(r->json, "index_topk_pattern");
    if (is_cut && (!given || json_is_null(given)))
        return;
    char pattern[MOST_LAYERS + 1] = "";
    for (int64_t layer = 0; layer < m->num_hidden_layers; layer++)
        pattern[layer] = layer_has_indexer(m, layer) ? 'F' : 'S';
    json_object_del(r->json, "index_topk_freq");
    json_object_del(r->json, "index_skip_topk_offset");
    json_object_del(r->json, "index_topk_pattern");
    if (strchr(pattern, 'S'))
        json_object_set_new(r->json, "index_topk_pattern", json_string(pattern));
}

static json_t *new_config(ModelType type) {
    static const char *const CLASSES[] = {
        [GLM_MOE_DSA] = "GlmMoeDsa", [DEEPSEEK_V32] = "DeepseekV32",  [DEEPSEEK_V3] = "DeepseekV3",
        [KIMI_K2] = "DeepseekV3",    [GLM4_MOE_LITE] = "Glm4MoeLite", [DEEPSEEK_V2] = "DeepseekV2",
    };
    return json_pack("{s:[s+], s:s, s:b, s:f, s:i, s:b, s:b}", "architectures", CLASSES[type],
                     "ForCausalLM", "hidden_act", "silu", "attention_bias", false,
                     "attention_dropout", 0.0, "moe_layer_freq", 1, "tie_word_embeddings", false,
                     "use_cache", true);
}

static void note_what_is_ignored(const Rewrite *r) {
    const ModelConfig *m = &r->recipe->model;
    if (m->latent_norm_eps == 1e-6 && !r->before)
        json_object_del(r->json, "latent_norm_eps");
    else if (m->latent_norm_eps != 1e-6)
        note(r->notes, "transformers ignores model.latent_norm_eps, and uses 1e-6");
}

static json_t *unquantised_modules(const Pack *pack) {
    json_t *modules = json_array();
    for (const Packed *item = pack->items; item < pack->items + pack->count; item++) {
        const char *last = strrchr(item->name, '.');
        if (item->dtype != DTYPE_E4M3 && last && strcmp(last, ".weight") == 0)
            json_array_append_new(modules, json_stringn(item->name, (size_t)(last - item->name)));
    }
    return modules;
}

static void write_types(const Rewrite *r, const WeightSource *source, const Pack *pack) {
    int64_t elements[DTYPE_E4M3 + 1] = {0};
    for (const Packed *item = pack->items; item < pack->items + pack->count; item++)
        elements[item->dtype] += shape_elements(item->shape);
    const char *type = elements[DTYPE_F32] > elements[DTYPE_BF16] + elements[DTYPE_F16] ? "float32"
                       : elements[DTYPE_F16] > elements[DTYPE_BF16]                     ? "float16"
                                                                    : "bfloat16";
    const bool is_old = json_object_get(r->json, "torch_dtype");
    if (is_old)
        json_object_set_new(r->json, "torch_dtype", json_string(type));
    if (!is_old || json_object_get(r->json, "dtype"))
        json_object_set_new(r->json, "dtype", json_string(type));

    json_t *given = json_object_get(r->json, "quantization_config");
    if (!elements[DTYPE_E4M3])
        json_object_del(r->json, "quantization_config");
    else if (!json_is_object(given))
        json_object_set_new(r->json, "quantization_config",
                            json_pack("{s:s, s:s, s:s, s:[II], s:o}", "quant_method", "fp8", "fmt",
                                      "e4m3", "activation_scheme", "dynamic", "weight_block_size",
                                      (json_int_t)source->block[0], (json_int_t)source->block[1],
                                      "modules_to_not_convert", unquantised_modules(pack)));
    else if (json_object_get(given, "modules_to_not_convert") &&
             has_changed(r, "model.num_hidden_layers"))
        json_object_set_new(given, "modules_to_not_convert", unquantised_modules(pack));
}

// One that Moxie cannot read, or that is of another architecture, is no use.
static bool load_before(Recipe *before, const WeightSource *source, ModelType type) {
    if (!source->config_path)
        return false;
    char *setting = string_format("model.config=%s", source->config_path);
    const bool ok = recipe_load(before, NULL, (const char *[]){setting}, 1, NULL, &(Error){0});
    free(setting);
    return ok && before->model.model_type == type;
}

json_t *config_file_of(const Recipe *recipe, const WeightSource *source, const Pack *pack,
                       const Notes *notes) {
    const ModelType type = recipe->model.model_type;
    Recipe before = {0};
    const bool is_new = !load_before(&before, source, type);
    const Rewrite r = {recipe, is_new ? NULL : &before,
                       is_new ? new_config(type) : json_deep_copy(source->config), notes};
    write_plain_keys(&r);
    write_rope(&r);
    write_layer_rules(&r);
    write_types(&r, source, pack);
    note_what_is_ignored(&r);
    if (is_new && type == KIMI_K2) // the same architecture, under the name that transformers knows
        json_object_set_new(r.json, "model_type", json_string("deepseek_v3"));
    recipe_free(&before);
    return r.json;
}

bool config_file_fits(const Recipe *recipe, const WeightSource *source) {
    Recipe before = {0};
    bool fits = load_before(&before, source, recipe->model.model_type);
    before.model.num_nextn_predict_layers = recipe->model.num_nextn_predict_layers;
    for (const Setting *s = SETTINGS; fits && s->key; s++)
        fits = !is_stored(recipe, s, MODEL) || !has_changed(&(Rewrite){recipe, &before}, s->key);
    recipe_free(&before);
    return fits;
}
