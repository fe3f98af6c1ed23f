// Where a model's keys come from, and how other tools spell them.
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "config/config_keys.h"
#include "config/recipe.h"
#include "config/shipped.h"
#include "config/stored_run.h"

const char *const INERT_MODEL_KEYS[] = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "chunk_size_feed_forward",
    "compression_config",
    "dtype",
    "ep_size",
    "head_dim",
    "id2label",
    "index_share_for_mtp_iteration",
    "is_encoder_decoder",
    "label2id",
    "layer_types",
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

// The rest of `key` if it is `head` or lies under it, else NULL.
static const char *after_head(const char *key, const char *head) {
    const size_t length = strlen(head);
    return strncasecmp(key, head, length) == 0 && (!key[length] || key[length] == '.')
               ? key + length
               : NULL;
}

bool model_key_is_inert(const char *key) {
    const char *rest = after_head(key, "model");
    for (const char *const *inert = INERT_MODEL_KEYS; rest && *rest && *inert; inert++) {
        if (after_head(rest + 1, *inert))
            return true;
    }
    return false;
}

void model_config_respell(Entries *entries) {
    static const char *const SPELLINGS[][2] = {
        {"model.rope_scaling", "model.rope_parameters"},
        {"model.rope_parameters.type", "model.rope_parameters.rope_type"},
        {"model.rope_theta", "model.rope_parameters.rope_theta"},
        {"model.partial_rotary_factor", "model.rope_parameters.partial_rotary_factor"},
        {"model.num_experts", "model.n_routed_experts"},
        {"model.num_local_experts", "model.n_routed_experts"},
        {"model.num_mtp_layers", "model.num_nextn_predict_layers"},
    };
    for (size_t i = 0; i < entries->count; i++) {
        Entry *entry = &entries->items[i];
        for (size_t j = 0; j < COUNT_OF(SPELLINGS); j++) {
            const char *rest = after_head(entry->key, SPELLINGS[j][0]);
            if (rest) {
                char *key = string_format("%s%s", SPELLINGS[j][1], rest);
                free(entry->key);
                entry->key = key;
            }
        }
        // A null section turns the config's scaling off.
        if (strcasecmp(entry->key, "model.rope_parameters") == 0 && !entry->values.count) {
            free(entry->key);
            entry->key = string_copy("model.rope_parameters.rope_type");
            string_list_take(&entry->values, string_copy("default"));
        }
    }
}

// They are transformers', but for the balance loss. DeepSeek-V3 was trained with that one, which
// its config.json leaves out.
#define DEEPSEEK_V3_DEFAULTS                                                                   \
    "vocab_size: 129280, hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61, " \
    "num_attention_heads: 128, q_lora_rank: 1536, qk_nope_head_dim: 128, v_head_dim: 128, "    \
    "n_group: 8, topk_group: 4, rms_norm_eps: 1e-6, aux_loss_alpha: 1e-4"

void model_config_add_defaults(Entries *entries) {
    static const char *const DEFAULTS[][2] = {
        {"deepseek_v3", "{" DEEPSEEK_V3_DEFAULTS ", max_position_embeddings: 4096}"},
        {"kimi_k2", "{" DEEPSEEK_V3_DEFAULTS ", max_position_embeddings: 4096}"},
        {"deepseek_v32",
         "{" DEEPSEEK_V3_DEFAULTS ", max_position_embeddings: 163840, index_n_heads: 64, "
         "indexer_rope_interleave: false}"},
        {"glm4_moe_lite",
         "{hidden_size: 2048, intermediate_size: 10240, moe_intermediate_size: 1536, "
         "num_hidden_layers: 47, first_k_dense_replace: 1, num_attention_heads: 20, q_lora_rank: "
         "768, "
         "n_routed_experts: 64, num_experts_per_tok: 4, routed_scaling_factor: 1.8}"},
        {"deepseek_v2",
         "{vocab_size: 102400, hidden_size: 4096, intermediate_size: 11008, moe_intermediate_size: "
         "1407, "
         "num_hidden_layers: 32, first_k_dense_replace: 0, num_attention_heads: 32, q_lora_rank: "
         "1536, "
         "qk_nope_head_dim: 128, v_head_dim: 128, n_routed_experts: 64, n_shared_experts: 2, "
         "num_experts_per_tok: 6, routed_scaling_factor: 1, norm_topk_prob: false, scoring_func: "
         "softmax, "
         "topk_method: greedy, rms_norm_eps: 1e-6, max_position_embeddings: 2048}"},
    };
    const char *type = entry_scalar(entries_find(entries, "model.model_type"));
    Error error;
    for (size_t i = 0; type && i < COUNT_OF(DEFAULTS); i++) {
        if (strcasecmp(type, DEFAULTS[i][0]) == 0)
            REQUIRE(entries_add_yaml(entries, DEFAULTS[i][1], DEFAULTS[i][0], "model.",
                                     SOURCE_MODEL_TYPE, &error));
    }
}

// A preset may start with `extends: OTHER`, and then holds only what differs.
// NOLINTNEXTLINE(misc-no-recursion): over the shipped files only
static void add_preset(Entries *entries, const ShippedFile *preset) {
    Error error;
    Entries own = {0};
    REQUIRE(
        entries_add_yaml(&own, preset->text, preset->name, "model.", SOURCE_MODEL_CONFIG, &error));
    const Entry *extends = entries_find(&own, "model.extends");
    if (extends)
        add_preset(entries, shipped_find(SHIPPED_PRESETS, entry_scalar(extends)));
    entries_absorb(entries, &own, extends);
}

// A quantization_config may list every tensor's name, so it has many bytes for its values.
json_t *config_json_read(const char *path, Error *error) {
    char *text = text_read(path, 16 << 20, error);
    json_t *config = text ? json_object_parse(text, path, 4 << 20, error) : NULL;
    free(text);
    return config;
}

// Another architecture is refused as that, and not for its other keys.
static bool read_type(Entries *entries, const json_t *config, const char *path, ModelType *type,
                      Error *error) {
    const char *name = json_string_value(json_object_get(config, "model_type"));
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
    json_t *config = config_json_read(path, error), *settings = NULL;
    ModelType type;
    const bool ok = config && read_type(entries, config, path, &type, error) &&
                    entries_add_json(entries, settings = config_settings(config, type), path,
                                     "model.", SOURCE_MODEL_CONFIG, error);
    json_decref(settings);
    json_decref(config);
    return ok;
}

// The model that a run trained, but not where that came from.
static bool add_run(Entries *entries, const char *folder, Error *error) {
    Entries stored = {0};
    const bool ok = stored_run_read(&stored, folder, SOURCE_MODEL_CONFIG, error);
    for (size_t i = 0; ok && i < stored.count; i++) {
        Entry *entry = &stored.items[i];
        if (after_head(entry->key, "model") && !after_head(entry->key, "model.config") &&
            !after_head(entry->key, "model.weights")) {
            *entries_append(entries, NULL, 0, NULL) = *entry;
            *entry = (Entry){0};
        }
    }
    entries_free(&stored);
    return ok;
}

bool model_config_read(Entries *entries, const char *name, Error *error) {
    char *path = path_absolute(name), *inside = string_format("%s/config.json", path);
    const ShippedFile *preset = shipped_find(SHIPPED_PRESETS, name);
    bool ok = true;
    if (preset) // a folder that happens to have a preset's name is ./NAME
        add_preset(entries, preset);
    else if (folder_is_run(path))
        ok = add_run(entries, path, error);
    else if (!path_exists(inside) && folder_has(path, "adapter_config.json"))
        ok = fail_input(error,
                        "%s has a PEFT adapter but no config.json; put the adapter's files in a "
                        "copy of its base model's folder",
                        path);
    else if (path_exists(path) || strchr(name, '/'))
        ok = add_config_file(entries, path_is_folder(path) ? inside : path, error);
    else {
        shipped_report_missing(SHIPPED_PRESETS, "preset", name, error);
        ok = false;
    }
    free(inside);
    free(path);
    return ok;
}
