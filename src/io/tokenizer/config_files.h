// The files beside a vocabulary: its config, further tokens and chat templates. They count as they
// do in transformers.
#pragma once

#include <jansson.h>

#include "io/hub/model_folder.h"
#include "io/tokenizer/tokenizer.h"

#define CONFIG_FILE "tokenizer_config.json"
#define SPECIAL_TOKENS_FILE "special_tokens_map.json"
#define ADDED_TOKENS_FILE "added_tokens.json"
#define TEMPLATE_FILE "chat_template.jinja"
#define REPLACED_TEMPLATE_FILE "chat_template.original.jinja" // which only an earlier Moxie wrote
#define TEMPLATES_FOLDER "additional_chat_templates"

enum { LARGEST_COMPANION = 32 << 20 };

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

// Keeps the folder's file of that name, if it has one.
bool config_files_add(ConfigFiles *files, ModelFolder *folder, const char *name, Error *error);

// As for tokenizer_save().
bool config_files_save(const ConfigFiles *files, const ChatFormat *chat, const char *folder,
                       Error *error);

// The templates that go with a model that was tuned in `chat`, which may be NULL. Returns a new
// reference, or NULL.
json_t *templates_to_save(const ConfigFiles *files, const ChatFormat *chat);
