// Reads and saves a tokenizer's config, special-token and template files, as transformers does.
#pragma once

#include <jansson.h>

#include "io/hub/model_folder.h"

#define JSON_FILE "tokenizer.json"
#define RANK_FILE "tiktoken.model"
#define CONFIG_FILE "tokenizer_config.json"
#define SPECIAL_TOKENS_FILE "special_tokens_map.json"
#define ADDED_TOKENS_FILE "added_tokens.json"
#define TEMPLATE_FILE "chat_template.jinja"
#define REPLACED_TEMPLATE_FILE "chat_template.original.jinja" // written by the first release only
#define TEMPLATES_FOLDER "additional_chat_templates"

// The Python files that transformers needs to load a tiktoken rank file. Moxie only copies them.
extern const char *const CODE_FILES[]; // ends with NULL

enum { MAX_CONFIG_BYTES = 32 << 20 };

// A zeroed struct is a tokenizer without config files.
typedef struct {
    StringList names, texts; // the names and contents of the files that are saved verbatim

    // Each is NULL if its file is absent or ignored. An unchanged `config` is saved verbatim.
    json_t *config, *special_tokens, *added_tokens;
    char *config_text;

    json_t *templates; // chat templates by name; a single one is "default"
} ConfigFiles;

// `is_version_1` reads only the files that the first release read (the setting data.version=1).
bool config_files_read(ConfigFiles *files, ModelFolder *folder, bool is_version_1, Error *error);
void config_files_free(ConfigFiles *files);

// Adds a file to those that will be saved, and takes ownership of `text`.
void config_files_keep(ConfigFiles *files, const char *name, char *text);

// Adds whichever of CODE_FILES the folder has to the files that will be saved.
bool config_files_add_code(ConfigFiles *files, ModelFolder *folder, Error *error);

// Reads all of a model's tokenizer files, with the vocabulary left unparsed, in order to copy them.
bool config_files_read_all(ConfigFiles *files, ModelFolder *model, Error *error);

// Writes the files to `folder` with `templates`, which maps names to chat templates. `templates`
// may be NULL, and this function releases it.
bool config_files_save(const ConfigFiles *files, json_t *templates, const char *folder,
                       Error *error);
