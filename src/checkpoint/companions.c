#include "checkpoint/companions.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/json.h"
#include "hub/name.h"

static const char GENERATION[] = "generation_config.json", TEMPLATE[] = "chat_template.jinja",
                  FORMER_TEMPLATE[] = "chat_template.original.jinja";

static const char *const TOKENIZER_FILES[] = {
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    FORMER_TEMPLATE,
    "tiktoken.model",
    "tokenization_moonshot.py",
    "tokenization_kimi.py",
    "tool_declaration_ts.py",
};

bool is_companion(const char *file) {
    bool found = strcmp(file, GENERATION) == 0;
    for (size_t i = 0; i < COUNT_OF(TOKENIZER_FILES); i++)
        found |= strcmp(file, TOKENIZER_FILES[i]) == 0;
    return found;
}

static bool is_empty_file(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_size == 0;
}

static bool copy_if_present(const Staging *staging, WeightSource *source, const char *file,
                            Error *error) {
    char *path, *text = NULL;
    const bool ok = source_find_file(source, file, &path, error) &&
                    (!path || !path_is_file(path) || is_empty_file(path) ||
                     ((text = file_read(path, 1 << 30, &(int64_t){0}, error)) &&
                      staging_write_text(staging, file, text, error)));
    free(text);
    free(path);
    return ok;
}

// An entry is MODULE.CLASS. One that starts with REPOSITORY-- is another model's.
static StringList code_files(const json_t *config) {
    StringList files = {0};
    const char *key;
    json_t *entry;
    json_object_foreach (json_object_get(config, "auto_map"), key, entry) {
        const char *text = json_is_string(entry) ? json_string_value(entry) : "";
        char *file = string_format("%.*s.py", (int)strcspn(text, "."), text);
        if (*text && !strstr(text, "--") && is_file_name(file))
            string_list_take(&files, file);
        else
            free(file);
    }
    return files;
}

static bool draft_has(const Staging *staging, const char *file) {
    char *path = staging_path(staging, file);
    const bool exists = path_exists(path);
    free(path);
    return exists;
}

bool companions_have_code(const Staging *staging, const json_t *config) {
    StringList files = code_files(config);
    bool all = true;
    for (size_t i = 0; i < files.count; i++)
        all &= draft_has(staging, files.items[i]);
    string_list_free(&files);
    return all;
}

static bool copy_others(const Staging *staging, WeightSource *source, Error *error) {
    static const char *const OTHERS[] = {GENERATION, "LICENSE", "LICENSE-MODEL"};
    StringList files = code_files(source->config);
    for (size_t i = 0; i < COUNT_OF(OTHERS); i++)
        string_list_take(&files, string_copy(OTHERS[i]));
    bool ok = true;
    for (size_t i = 0; ok && i < files.count; i++)
        ok = copy_if_present(staging, source, files.items[i], error);
    string_list_free(&files);
    return ok;
}

// transformers prefers this file to a template in tokenizer_config.json.
static bool write_template(const Staging *staging, const ChatFormat *chat, Error *error) {
    char *path = staging_path(staging, TEMPLATE),
         *former = path_exists(path) ? file_read(path, 1 << 30, &(int64_t){0}, &(Error){0}) : NULL;
    const bool ok = (!former || strcmp(former, chat_template(chat)) == 0 ||
                     staging_write_text(staging, FORMER_TEMPLATE, former, error)) &&
                    staging_write_text(staging, TEMPLATE, chat_template(chat), error);
    free(former);
    free(path);
    return ok;
}

static void add_stop(json_t *stops, int64_t id, const ModelConfig *model) {
    bool is_new = id >= 0 && id < model->vocab_size;
    for (size_t i = 0; i < json_array_size(stops); i++)
        is_new &= json_integer_value(json_array_get(stops, i)) != id;
    if (is_new)
        json_array_append_new(stops, json_integer(id));
}

static json_t *new_generation_config(const ModelConfig *model) {
    json_t *config = json_object();
    if (model->bos_token_id >= 0)
        json_object_set_new(config, "bos_token_id", json_integer(model->bos_token_id));
    if (model->pad_token_id >= 0)
        json_object_set_new(config, "pad_token_id", json_integer(model->pad_token_id));
    return config;
}

// A stop that is several tokens is left out: with stop_strings here, transformers would refuse to
// generate unless it were also given the tokenizer.
static bool write_stops(const Staging *staging, const ModelConfig *model,
                        const Tokenizer *tokenizer, const ChatFormat *chat, Error *error) {
    char *path = staging_path(staging, GENERATION);
    const bool exists = path_exists(path);
    json_t *config =
        exists ? json_object_read(path, 16 << 20, error) : new_generation_config(model);
    free(path);
    if (!config)
        return fail_within(error, "the model's %s", GENERATION);
    json_t *given = json_object_get(config, "eos_token_id");
    json_t *stops = json_is_array(given) ? json_copy(given) : json_array();
    if (json_is_integer(given))
        json_array_append(stops, given);
    const size_t count = json_array_size(stops);
    for (size_t i = 0; i < model->eos_token_id.count; i++)
        add_stop(stops, model->eos_token_id.items[i], model);
    if (tokenizer)
        add_stop(stops, tokenizer_eos(tokenizer), model);
    for (const char *const *stop = chat ? chat_stops(chat) : NULL; stop && *stop; stop++)
        add_stop(stops, tokenizer_added_token(tokenizer, *stop), model);
    const bool changed = json_array_size(stops) > count;
    if (changed)
        json_object_set(config, "eos_token_id", stops);
    const bool ok = (exists && !changed) || staging_write_json(staging, GENERATION, config, error);
    json_decref(stops);
    json_decref(config);
    return ok;
}

bool companions_write(const Staging *staging, WeightSource *source, const ModelConfig *model,
                      const Tokenizer *tokenizer, const ChatFormat *chat, Error *error) {
    REQUIRE(tokenizer || !chat);
    bool ok = copy_others(staging, source, error) &&
              (!tokenizer || tokenizer_save(tokenizer, staging->draft, error));
    for (size_t i = 0; ok && !tokenizer && i < COUNT_OF(TOKENIZER_FILES); i++)
        ok = copy_if_present(staging, source, TOKENIZER_FILES[i], error);
    return ok && (!chat || write_template(staging, chat, error)) &&
           write_stops(staging, model, tokenizer, chat, error);
}
