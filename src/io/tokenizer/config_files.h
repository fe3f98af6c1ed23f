// The files beside a vocabulary: its config, further tokens and chat templates. They count as they
// do in transformers.
#pragma once

#include <jansson.h>
#include <string.h>

#include "io/hub/model_folder.h"

#define JSON_FILE "tokenizer.json"
#define RANK_FILE "tiktoken.model"
#define CONFIG_FILE "tokenizer_config.json"
#define SPECIAL_TOKENS_FILE "special_tokens_map.json"
#define ADDED_TOKENS_FILE "added_tokens.json"
#define TEMPLATE_FILE "chat_template.jinja"
#define REPLACED_TEMPLATE_FILE "chat_template.original.jinja" // which only an earlier Moxie wrote
#define TEMPLATES_FOLDER "additional_chat_templates"

// The Python files that transformers needs to load a tiktoken rank file. Moxie only copies them.
extern const char *const CODE_FILES[]; // ends with NULL

enum { MAX_CONFIG_BYTES = 32 << 20 };

// All zeros is a tokenizer that has none.
typedef struct {
    StringList names, texts; // of the files that are saved as they are

    // Each is NULL if no such file counts. The config is saved as it is unless this has changed.
    json_t *config, *special_tokens, *added_tokens;
    char *config_text;

    json_t *templates;         // by name; a single one is "default"
    json_t *replaced_template; // the model's own, where an earlier Moxie left it beside its own
} ConfigFiles;

// With `is_version_1`, only the files that data.version 1 knows.
bool config_files_read(ConfigFiles *files, ModelFolder *folder, bool is_version_1, Error *error);
void config_files_free(ConfigFiles *files);

// Keeps `text`, and frees it in the end.
void config_files_keep(ConfigFiles *files, const char *name, char *text);

// Adds whichever of CODE_FILES the folder has to the files that will be saved.
bool config_files_add_code(ConfigFiles *files, ModelFolder *folder, Error *error);

// Reads all of a model's tokenizer files, with the vocabulary left unparsed, in order to copy them.
bool config_files_read_all(ConfigFiles *files, ModelFolder *model, Error *error);

// Writes the files to `folder` with `templates`, which maps names to chat templates. It may be
// NULL, and this function releases it.
bool config_files_save(const ConfigFiles *files, json_t *templates, const char *folder,
                       Error *error);

static inline bool json_says(const json_t *object, const char *key, const char *value) {
    const char *text = json_string_value(json_object_get(object, key));
    return text && strcmp(text, value) == 0;
}
