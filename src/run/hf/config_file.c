#include "run/hf/config_file.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/json.h"
#include "config/model_source.h"
#include "run/recipe/load.h"

static const char MODEL[] = "model.", ROPE[] = "model.rope_parameters.";

// The transformers release that exports were checked with. If a config has no version, some
// releases mistake the model for Mistral's, and recommend a tokenizer regex that changes token ids.
static const char TRANSFORMERS_VERSION[] = "5.27.1";

typedef struct {
    const Recipe *recipe;
    const Recipe *before; // the model in the source's config.json; NULL if writing a new one
    json_t *json;
} ConfigRewrite;

// Whether the setting is in `section`, is a field of ModelConfig, and applies to this model.
static bool belongs_in_config(const Recipe *recipe, const Setting *s, const char *section) {
    return starts_with(s->key, section) && !(s->flags & INPUT_ONLY) &&
           s->offset - offsetof(Recipe, model) < sizeof(ModelConfig) &&
           !recipe_why_ineffective(recipe, s);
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

// Whether the recipe's value differs from the source's. In a new config, every key counts as
// changed.
static bool has_changed(const ConfigRewrite *r, const char *key) {
    if (!r->before)
        return true;
    const Setting *s = setting_find(SETTINGS, key);
    json_t *now = value_to_json(s, r->recipe), *then = value_to_json(s, r->before);
    const bool changed = !json_equal(now, then);
    json_decref(now);
    json_decref(then);
    return changed;
}

// Writes the sizes that transformers would otherwise derive from other keys, possibly with another
// result than the model has.
static void write_derived_sizes(const ConfigRewrite *r) {
    const ModelConfig *m = &r->recipe->model;
    json_put_integer(r->json, "num_key_value_heads", m->num_key_value_heads);
    if (!model_has_mla(m) &&
        (has_changed(r, "model.hidden_size") || has_changed(r, "model.num_attention_heads")))
        json_put_integer(r->json, "head_dim", m->head_dim);
    if (model_has_mla(m) &&
        (has_changed(r, "model.qk_nope_head_dim") || has_changed(r, "model.qk_rope_head_dim"))) {
        json_put_integer(r->json, "qk_head_dim", m->qk_nope_head_dim + m->qk_rope_head_dim);
        json_object_del(r->json, "head_dim");
    }
}

static void write_plain_keys(const ConfigRewrite *r) {
    static const char *const OTHER_SPELLINGS[][2] = {
        {"model.n_routed_experts", "num_experts"},
        {"model.n_routed_experts", "num_local_experts"},
        {"model.num_nextn_predict_layers", "num_mtp_layers"},
        {"model.num_hidden_layers", "layer_types"},
    };
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (belongs_in_config(r->recipe, s, MODEL) && !belongs_in_config(r->recipe, s, ROPE) &&
            has_changed(r, s->key))
            json_object_set_new(r->json, s->key + strlen(MODEL), value_to_json(s, r->recipe));
    }
    for (size_t i = 0; i < COUNT_OF(OTHER_SPELLINGS); i++) {
        if (has_changed(r, OTHER_SPELLINGS[i][0]))
            json_object_del(r->json, OTHER_SPELLINGS[i][1]);
    }
}

// Fixes the keys that contradict the model. Moxie ignores them, but transformers does not.
static void fix_stale_keys(const ConfigRewrite *r) {
    const ModelConfig *m = &r->recipe->model;
    const size_t layers = (size_t)m->num_hidden_layers;
    json_object_del(r->json, "transformers_weights");
    if (json_get_integer(r->json, "pad_token_id") >= m->vocab_size)
        json_object_set_new(r->json, "pad_token_id", json_null());
    if ((m->model_type == DEEPSEEK_V3 || m->model_type == KIMI_K2) &&
        json_get_integer(r->json, "head_dim") != m->qk_rope_head_dim)
        json_object_del(r->json, "head_dim");
    if (json_array_size(json_object_get(r->json, "layer_types")) != layers)
        json_object_del(r->json, "layer_types");
    // The source's sliding window was unused, or Moxie would have refused it. With another number
    // of layers or a longer context, transformers might start to use it, so it is removed.
    if (json_get_integer(r->json, "sliding_window") &&
        !json_is_false(json_object_get(r->json, "use_sliding_window")) &&
        (has_changed(r, "model.num_hidden_layers") ||
         has_changed(r, "model.max_position_embeddings")))
        json_object_set_new(r->json, "sliding_window", json_null());
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (s->kind != SETTING_CHOICES || !belongs_in_config(r->recipe, s, MODEL))
            continue;
        const char *key = s->key + strlen(MODEL);
        if (json_is_array(json_object_get(r->json, key)))
            json_object_set_new(r->json, key, value_to_json(s, r->recipe));
    }
}

// RoPE is described either by rope_parameters or by the older rope_theta and rope_scaling. A config
// that has the older keys keeps them, since the model's custom code (trust_remote_code) may not
// read rope_parameters. A new config of a GQA type also gets the older keys. transformers 4 can
// load these types, but it ignores rope_parameters and would silently use its default RoPE.
static void write_rope(const ConfigRewrite *r) {
    const ModelConfig *m = &r->recipe->model;
    json_t *rope = json_object();
    bool changed = false;
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (!belongs_in_config(r->recipe, s, ROPE))
            continue;
        json_t *value = value_to_json(s, r->recipe);
        changed |= has_changed(r, s->key);
        if (!json_is_null(value))
            json_object_set_new(rope, s->key + strlen(ROPE), value);
    }
    if (changed)
        json_object_del(r->json, "original_max_position_embeddings");
    if (changed && m->model_type == GLM4_MOE)
        json_object_set_new(r->json, "partial_rotary_factor", json_real(m->partial_rotary_factor));
    if (changed && (r->before ? !!json_object_get(r->json, "rope_parameters") : model_has_mla(m))) {
        json_object_set(r->json, "rope_parameters", rope);
        json_object_del(r->json, "rope_scaling");
        json_object_del(r->json, "rope_theta");
    } else if (changed) {
        json_object_set(r->json, "rope_theta", json_object_get(rope, "rope_theta"));
        json_object_del(rope, "rope_theta");
        json_object_del(rope, "partial_rotary_factor");
        if (model_has_mla(m)) { // DeepSeek's custom code knows only the older name
            json_object_set(rope, "type", json_object_get(rope, "rope_type"));
            json_object_del(rope, "rope_type");
        }
        json_object_set(r->json, "rope_scaling", m->rope_type == ROPE_DEFAULT ? json_null() : rope);
    }
    json_decref(rope);
}

static bool is_prefix_of(const IntegerList *start, const IntegerList *whole) {
    return start->count <= whole->count &&
           memcmp(start->items, whole->items, start->count * sizeof *start->items) == 0;
}

// For these model types, transformers ignores mlp_layer_types and reads first_k_dense_replace.
static bool ignores_mlp_list(const ModelConfig *m) {
    return m->model_type == DEEPSEEK_V3 || m->model_type == KIMI_K2 ||
           m->model_type == DEEPSEEK_V2 || m->model_type == GLM4_MOE;
}

// qwen3_moe has its own keys for the number of experts and for the dense layers.
static void write_qwen_experts(const ConfigRewrite *r) {
    const ModelConfig *m = &r->recipe->model;
    json_object_del(r->json, "n_routed_experts");
    json_object_del(r->json, "mlp_layer_types");
    if (has_changed(r, "model.n_routed_experts"))
        json_put_integer(r->json, "num_experts", m->n_routed_experts);
    if (!has_changed(r, "model.mlp_layer_types"))
        return;
    json_t *dense = json_array();
    for (int64_t layer = 0; layer < m->num_hidden_layers; layer++) {
        if (m->mlp_layer_types.items[layer] == MLP_DENSE)
            json_array_append_new(dense, json_integer(layer));
    }
    json_put_integer(r->json, "decoder_sparse_step", 1);
    json_object_set_new(r->json, "mlp_only_layers", dense);
}

// Some programs read per-layer lists such as mlp_layer_types, and others read rules such as
// first_k_dense_replace, so the two must agree.
static void write_layer_rules(const ConfigRewrite *r) {
    const ModelConfig *m = &r->recipe->model;
    const int64_t dense = leading_dense_layers(m);
    if (has_changed(r, "model.mlp_layer_types") ||
        (ignores_mlp_list(m) && json_object_get(r->json, "mlp_layer_types")))
        json_put_integer(r->json, "first_k_dense_replace", dense);
    // For glm4_moe_lite, transformers reads only mlp_layer_types, whose default has one dense
    // layer.
    if (m->model_type == GLM4_MOE_LITE && dense != 1)
        json_object_set_new(
            r->json, "mlp_layer_types",
            value_to_json(setting_find(SETTINGS, "model.mlp_layer_types"), r->recipe));
    if (!model_has_indexer(m) || !has_changed(r, "model.indexer_types"))
        return;
    const bool is_truncated =
        r->before && is_prefix_of(&m->indexer_types, &r->before->model.indexer_types);
    const json_t *given = json_object_get(r->json, "index_topk_pattern");
    if (is_truncated && (!given || json_is_null(given)))
        return;
    char pattern[MAX_LAYERS + 1] = "";
    for (int64_t layer = 0; layer < m->num_hidden_layers; layer++)
        pattern[layer] = layer_has_indexer(m, layer) ? 'F' : 'S';
    json_object_del(r->json, "index_topk_freq");
    json_object_del(r->json, "index_skip_topk_offset");
    json_object_del(r->json, "index_topk_pattern");
    if (strchr(pattern, 'S'))
        json_object_set_new(r->json, "index_topk_pattern", json_string(pattern));
}

static json_t *new_config(ModelType type, json_t *original) {
    json_t *config =
        json_pack("{s:[s+], s:s, s:f, s:b}", "architectures", MODEL_TYPES[type].class_name,
                  "ForCausalLM", "hidden_act", "silu", "attention_dropout", 0.0, "use_cache", true);
    if (model_type_is_among(type, MLA_TYPES))
        json_object_update_new(
            config, json_pack("{s:b, s:i}", "attention_bias", false, "moe_layer_freq", 1));
    json_object_update_new(config, config_unknown_keys(original));
    return config;
}

// Adds transformers_version if it is missing. That key can change Moxie's default for
// latent_norm_eps (see began_in_transformers()), so the epsilon is then written explicitly.
static void write_version(const ConfigRewrite *r) {
    if (json_is_string(json_object_get(r->json, "transformers_version")))
        return;
    json_object_set_new(r->json, "transformers_version", json_string(TRANSFORMERS_VERSION));
    if (model_has_mla(&r->recipe->model))
        json_object_set_new(r->json, "latent_norm_eps",
                            json_real(r->recipe->model.latent_norm_eps));
}

static json_t *unquantized_modules(const ModelConfig *m, const WriteList *outputs) {
    json_t *modules = m->tie_word_embeddings ? json_pack("[s]", "lm_head") : json_array();
    for (const WriteItem *item = outputs->items; item < outputs->items + outputs->count; item++) {
        const char *last = strrchr(item->name, '.');
        if (item->dtype != DTYPE_E4M3 && ends_with(item->name, ".weight"))
            json_array_append_new(modules, json_stringn(item->name, (size_t)(last - item->name)));
    }
    return modules;
}

static void write_dtype_and_quantization(const ConfigRewrite *r, const WeightSource *source,
                                         const WriteList *outputs) {
    int64_t elements[DTYPE_E4M3 + 1] = {0};
    bool was_fp8 = false;
    for (const WriteItem *item = outputs->items; item < outputs->items + outputs->count; item++) {
        elements[item->dtype] += shape_elements(item->shape);
        was_fp8 |= item->weight.original.dtype == DTYPE_E4M3;
    }
    const char *type = elements[DTYPE_F32] > elements[DTYPE_BF16] + elements[DTYPE_F16] ? "float32"
                       : elements[DTYPE_F16] > elements[DTYPE_BF16]                     ? "float16"
                                                                    : "bfloat16";
    const bool is_old = json_object_get(r->json, "torch_dtype");
    if (is_old)
        json_object_set_new(r->json, "torch_dtype", json_string(type));
    if (!is_old || json_object_get(r->json, "dtype"))
        json_object_set_new(r->json, "dtype", json_string(type));

    json_t *given = json_object_get(r->json, "quantization_config");
    json_object_del(r->json, "compression_config"); // an old name of quantization_config
    if (!elements[DTYPE_E4M3])
        json_object_del(r->json, "quantization_config");
    else if (!given || !was_fp8 || !source_has_fp8_config(source))
        json_object_set_new(r->json, "quantization_config",
                            json_pack("{s:s, s:s, s:s, s:[II], s:o}", "quant_method", "fp8", "fmt",
                                      "e4m3", "activation_scheme", "dynamic", "weight_block_size",
                                      (json_int_t)source->quantization.block[0],
                                      (json_int_t)source->quantization.block[1],
                                      "modules_to_not_convert",
                                      unquantized_modules(&r->recipe->model, outputs)));
    else if (json_object_get(given, "modules_to_not_convert") &&
             has_changed(r, "model.num_hidden_layers"))
        json_object_set_new(given, "modules_to_not_convert",
                            unquantized_modules(&r->recipe->model, outputs));
}

// Returns whether the source has a config that Moxie can read and whose model type is `type`.
static bool load_source_config(Recipe *before, const WeightSource *source, ModelType type) {
    if (!source->config_path)
        return false;
    char *setting = string_format("model.config=%s", source->config_path);
    const bool ok = recipe_load(before, NULL, (const char *[]){setting}, 1, NULL, &(Error){0});
    free(setting);
    return ok && before->model.model_type == type;
}

bool config_file_check(const ModelConfig *m, Error *error) {
    const ModelConfig read = model_as_transformers_reads(m);
    const int64_t leading = leading_dense_layers(m);
    bool has_later_dense = false, shares_indexers = false;
    for (int64_t layer = 0; layer < m->num_hidden_layers; layer++) {
        has_later_dense |= layer > leading && m->mlp_layer_types.items[layer] == MLP_DENSE;
        shares_indexers |= model_has_indexer(m) && !layer_has_indexer(m, layer);
    }
    const struct {
        bool holds;
        const char *text;
    } cases[] = {
        {read.scoring_func != m->scoring_func,
         "it ignores model.scoring_func: deepseek_v2 has softmax, and the other types sigmoid"},
        {read.topk_method != m->topk_method, "it uses model.topk_method=noaux_tc for every model "
                                             "type except deepseek_v2, which does not support it"},
        {m->topk_method == TOPK_NOAUX_TC && m->n_routed_experts < 2 * m->n_group &&
             leading < m->num_hidden_layers,
         "it needs at least two experts in each of the model.n_group groups"},
        {has_later_dense && ignores_mlp_list(m),
         m->model_type == DEEPSEEK_V2 || m->model_type == GLM4_MOE
             ? "it ignores model.mlp_layer_types for this model type, where dense layers come first"
             : "it ignores model.mlp_layer_types for this model type; add "
               "model.model_type=glm4_moe_lite"},
        {shares_indexers && m->model_type == DEEPSEEK_V32,
         "it ignores model.indexer_types for this model type; add model.model_type=glm_moe_dsa"},
        {(m->model_type == DEEPSEEK_V2 || m->model_type == LLAMA) &&
             m->hidden_size % m->num_attention_heads,
         "for this model type it needs model.num_attention_heads to divide model.hidden_size"},
        {model_has_mla(m) && m->latent_norm_eps != TRANSFORMERS_LATENT_EPS &&
             m->latent_norm_eps != m->rms_norm_eps,
         "it ignores model.latent_norm_eps, which must be 1e-6 (as in transformers) or "
         "rms_norm_eps (as in vLLM and SGLang)"},
    };
    Error problems = {0};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (cases[i].holds)
            problems_add_input(&problems, "%s", cases[i].text);
    }
    return problems_check(&problems, error) ||
           fail_with_context(error, "transformers would not run an export of this model correctly");
}

json_t *config_file_build(const Recipe *recipe, const WeightSource *source,
                          const WriteList *outputs) {
    const ModelType type = recipe->model.model_type;
    Recipe before = {0}, written = *recipe;
    written.model = model_as_transformers_reads(&recipe->model);
    const bool is_new = !load_source_config(&before, source, type);
    json_t *original = config_text_model(source->config);
    const ConfigRewrite r = {&written, is_new ? NULL : &before,
                             is_new ? new_config(type, original) : json_deep_copy(original)};
    write_plain_keys(&r);
    write_derived_sizes(&r);
    fix_stale_keys(&r);
    write_rope(&r);
    if (type == QWEN3_MOE)
        write_qwen_experts(&r);
    else if (model_type_is_among(type, DEEPSEEK_MOE_TYPES))
        write_layer_rules(&r);
    write_dtype_and_quantization(&r, source, outputs);
    write_version(&r);
    recipe_free(&before);
    return r.json;
}

// Kimi K2 has DeepSeek-V3's architecture, which transformers knows only as deepseek_v3.
void config_file_drop_code(json_t *config) {
    json_object_del(config, "auto_map");
    if (strcasecmp(json_get_string(config, "model_type"), "kimi_k2") == 0)
        json_object_set_new(config, "model_type", json_string("deepseek_v3"));
}

bool config_file_matches(const Recipe *recipe, const WeightSource *source) {
    Recipe before = {0};
    bool fits = load_source_config(&before, source, recipe->model.model_type);
    before.model = model_as_transformers_reads(&before.model);
    before.model.num_nextn_predict_layers = recipe->model.num_nextn_predict_layers;
    before.model.latent_norm_eps = recipe->model.latent_norm_eps; // transformers ignores it
    for (const Setting *s = SETTINGS; fits && s->key; s++)
        fits = !belongs_in_config(recipe, s, MODEL) ||
               !has_changed(&(ConfigRewrite){recipe, &before}, s->key);
    recipe_free(&before);
    return fits;
}
