#include "run/hf/generation_config.h"

#include "base/json.h"

const char GENERATION_CONFIG[] = "generation_config.json";

static const char *const SUPPORTED[] = {"do_sample",      "temperature", "top_k",
                                        "top_p",          "min_p",       "repetition_penalty",
                                        "max_new_tokens", "stop_strings"};

// `neutral` is the value at which the setting has no effect.
static const struct {
    const char *key;
    double neutral;
} UNSUPPORTED[] = {{"num_beams", 1},
                   {"typical_p", 1},
                   {"guidance_scale", 1},
                   {"encoder_repetition_penalty", 1},
                   {"top_h"},
                   {"epsilon_cutoff"},
                   {"eta_cutoff"},
                   {"min_length"},
                   {"min_new_tokens"},
                   {"no_repeat_ngram_size"},
                   {"encoder_no_repeat_ngram_size"},
                   {"penalty_alpha"},
                   {"bad_words_ids"},
                   {"suppress_tokens"},
                   {"begin_suppress_tokens"},
                   {"sequence_bias"},
                   {"forced_bos_token_id", -1},
                   {"forced_eos_token_id", -1},
                   {"exponential_decay_length_penalty"},
                   {"watermarking_config"},
                   {"token_healing"}};

const char *generation_unsupported_key(const json_t *config) {
    for (size_t i = 0; i < COUNT_OF(UNSUPPORTED); i++) {
        const json_t *value = json_object_get(config, UNSUPPORTED[i].key);
        if (json_is_number(value)
                ? json_number_value(value) != UNSUPPORTED[i].neutral
                : json_is_true(value) || json_array_size(value) || json_object_size(value))
            return UNSUPPORTED[i].key;
    }
    return NULL;
}

json_t *generation_list(const json_t *config, const char *key) {
    json_t *given = json_object_get(config, key);
    return json_is_array(given) ? json_copy(given)
                                : json_pack("[O*]", json_is_null(given) ? NULL : given);
}

bool generation_has_stops(const json_t *config) {
    const json_t *stops = json_object_get(config, "eos_token_id");
    return json_is_integer(stops) || json_array_size(stops);
}

static bool has_stop(const json_t *config, int64_t id) {
    json_t *stops = generation_list(config, "eos_token_id");
    bool found = false;
    for (size_t i = 0; i < json_array_size(stops); i++)
        found |= json_integer_value(json_array_get(stops, i)) == id;
    json_decref(stops);
    return found;
}

void generation_add_stop(json_t *config, int64_t id, const ModelConfig *model) {
    if (id < 0 || id >= model->vocab_size || has_stop(config, id))
        return;
    json_t *stops = generation_list(config, "eos_token_id");
    json_array_append_new(stops, json_integer(id));
    json_object_set_new(config, "eos_token_id", stops);
}

static void copy_key(json_t *config, const json_t *stored, const char *key) {
    json_t *value = json_object_get(stored, key);
    if (value && !json_is_null(value))
        json_object_set(config, key, value);
}

static json_t *from_model_config(const json_t *stored, const ModelConfig *model) {
    json_t *config = json_object();
    if (model->bos_token_id >= 0)
        json_put_integer(config, "bos_token_id", model->bos_token_id);
    if (model->pad_token_id >= 0)
        json_put_integer(config, "pad_token_id", model->pad_token_id);
    for (size_t i = 0; i < COUNT_OF(SUPPORTED); i++)
        copy_key(config, stored, SUPPORTED[i]);
    for (size_t i = 0; i < COUNT_OF(UNSUPPORTED); i++)
        copy_key(config, stored, UNSUPPORTED[i].key);
    return config;
}

json_t *generation_config_read(const char *path, const json_t *stored, const ModelConfig *model,
                               Error *error) {
    json_t *config =
        path ? json_object_read(path, 16 << 20, error) : from_model_config(stored, model);
    const bool hides_stored = path && generation_has_stops(config);
    for (size_t i = 0; config && i < model->eos_token_id.count; i++) {
        const int64_t id = model->eos_token_id.items[i];
        if (!hides_stored ||
            !(has_stop(stored, id) || has_stop(json_object_get(stored, "text_config"), id)))
            generation_add_stop(config, id, model);
    }
    return config;
}
