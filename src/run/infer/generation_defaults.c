#include "run/infer/generation_defaults.h"

#include <stdlib.h>

#include "base/json.h"
#include "config/stored_run.h"
#include "run/hf/generation_config.h"
#include "run/hf/source.h"

enum { TRANSFORMERS_TOP_K = 50 };

// Returns a new generation config, or NULL. For a data.version 1 run, only the recipe is used.
static json_t *read_config(const Recipe *recipe, const Notes *notes, Error *error) {
    const char *weights = recipe->model_weights;
    const bool is_run = folder_is_run(weights);
    if (is_run && run_data_version(weights) == 1)
        return generation_config_read(NULL, NULL, &recipe->model, error);
    char *home = is_run ? string_format("%s/%s", weights, BASE_FOLDER) : string_copy(weights);
    char *path = NULL, *stored_path = NULL;
    json_t *stored = NULL, *config = NULL;
    ModelFolder folder;
    if (model_folder_open_holding(&folder, home, (const char *[]){GENERATION_CONFIG, NULL}, notes,
                                  error) &&
        model_folder_find(&folder, GENERATION_CONFIG, &path, error) &&
        model_folder_find(&folder, MODEL_CONFIG, &stored_path, error) &&
        (!stored_path || (stored = json_object_read(stored_path, 16 << 20, error))))
        config = generation_config_read(path, stored, &recipe->model, error);
    model_folder_close(&folder);
    json_decref(stored);
    free(stored_path);
    free(path);
    free(home);
    return config;
}

static void read_stop_ids(Tokens *ids, json_t *config, const Recipe *recipe,
                          const Tokenizer *tokenizer) {
    json_t *stops = generation_list(config, "eos_token_id");
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (json_is_integer(json_array_get(stops, i)))
            tokens_append(ids, (int32_t)json_integer_value(json_array_get(stops, i)));
    json_decref(stops);
    // Add the tokenizer's EOS if the config names no stop token, if the model is a run (training
    // appends EOS to each document), or if the user chose the tokenizer with data.tokenizer.
    if (!ids->count || folder_is_run(recipe->model_weights) ||
        recipe_set_explicitly(recipe, "data.tokenizer"))
        tokens_append(ids, tokenizer_eos(tokenizer));
}

// Leaves `*value` unchanged if the key is absent.
static bool read_number(const json_t *config, const char *key, double min, double max,
                        double *value, Error *error) {
    const json_t *given = json_object_get(config, key);
    if (!given || json_is_null(given))
        return true;
    *value = json_number_value(given);
    return (json_is_number(given) && *value >= min && *value <= max) ||
           fail_input(error, "%s must be a number from %g to %g", key, min, max);
}

static bool read_sampling(GenerationDefaults *defaults, const json_t *config, Error *error) {
    const char *unsupported = generation_unsupported_key(config);
    if (unsupported)
        return fail_input(error, "%s is not supported", unsupported);
    json_t *texts = generation_list(config, "stop_strings");
    for (size_t i = 0; i < json_array_size(texts); i++)
        if (json_string_length(json_array_get(texts, i)))
            string_list_add(&defaults->stop_texts, json_string_value(json_array_get(texts, i)));
    json_decref(texts);
    SamplingParams *sampling = &defaults->sampling;
    defaults->samples = json_is_true(json_object_get(config, "do_sample"));
    double top_k = defaults->samples ? TRANSFORMERS_TOP_K : 0;
    double max_tokens = (double)defaults->max_tokens;
    if (!read_number(config, "temperature", 0, 100, &sampling->temperature, error) ||
        !read_number(config, "top_k", -1, INT32_MAX, &top_k, error) ||
        !read_number(config, "top_p", 0, 1, &sampling->top_p, error) ||
        !read_number(config, "min_p", 0, 1, &sampling->min_p, error) ||
        !read_number(config, "repetition_penalty", 0.01, 100, &defaults->repetition_penalty,
                     error) ||
        !read_number(config, "max_new_tokens", 1, MAX_NEW_TOKENS, &max_tokens, error))
        return false;
    sampling->top_k = max_i64(0, (int64_t)top_k);
    defaults->max_tokens = (int64_t)max_tokens;
    return true;
}

bool defaults_read(GenerationDefaults *defaults, const Recipe *recipe, const Tokenizer *tokenizer,
                   bool only_stop_ids, const Notes *notes, Error *error) {
    *defaults = (GenerationDefaults){
        .sampling = {.temperature = 1, .top_p = 1}, .repetition_penalty = 1, .max_tokens = 256};
    json_t *config = read_config(recipe, notes, error);
    if (!config)
        return false;
    read_stop_ids(&defaults->stop_ids, config, recipe, tokenizer);
    const bool ok = only_stop_ids || read_sampling(defaults, config, error);
    json_decref(config);
    return ok || fail_with_context(
                     error, "the model's generation settings (--no-model-defaults ignores them)");
}

void defaults_free(GenerationDefaults *defaults) {
    tokens_free(&defaults->stop_ids);
    string_list_free(&defaults->stop_texts);
}
