#include "io/tokenizer/config_files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"

enum { MAX_LONG_NUMBERS = 8 };

void config_files_keep(ConfigFiles *files, const char *name, char *text) {
    string_list_add(&files->names, name);
    string_list_take(&files->texts, text);
}

// Allows duplicate keys, as Python does, and the integer 10^30 that transformers writes for an
// unlimited length. Jansson rejects that as too big, so ".0" is appended to make it a real.
static json_t *parse_config(const char *text, const char *path, Error *error) {
    if (!json_check_size(text, strlen(text), MAX_CONFIG_BYTES, error)) {
        error_prefix(error, "%s", path);
        return NULL;
    }
    char *patched = string_copy(text);
    json_error_t problem;
    json_t *config;
    for (int patches = 0; !(config = json_loads(patched, 0, &problem)) &&
                          starts_with(problem.text, "too big") && patches < MAX_LONG_NUMBERS;
         patches++) {
        char *longer =
            string_format("%.*s.0%s", problem.position, patched, patched + problem.position);
        free(patched);
        patched = longer;
    }
    if (!json_is_object(config)) {
        json_decref(config);
        config = json_object_parse(patched, path, MAX_CONFIG_BYTES, error); // sets the error
    }
    free(patched);
    return config;
}

// Leaves `*text` NULL if the file is missing or empty. Also parses it, unless `json` is NULL.
static bool read_text(ModelFolder *folder, const char *name, char **text, json_t **json,
                      Error *error) {
    char *path;
    struct stat status;
    bool ok = model_folder_find(folder, name, &path, error);
    if (ok && path && (stat(path, &status) != 0 || status.st_size))
        ok = (*text = text_read(path, MAX_CONFIG_BYTES, error)) &&
             (!json || (*json = parse_config(*text, path, error)));
    free(path);
    return ok;
}

static bool add_file(ConfigFiles *files, ModelFolder *folder, const char *name, json_t **json,
                     bool is_saved, Error *error) {
    char *text = NULL;
    const bool ok = read_text(folder, name, &text, json, error);
    if (text && is_saved)
        config_files_keep(files, name, text);
    else
        free(text);
    return ok;
}

const char *const CODE_FILES[] = {"tokenization_kimi.py", "tokenization_moonshot.py",
                                  "tool_declaration_ts.py", NULL};

bool config_files_add_code(ConfigFiles *files, ModelFolder *folder, Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && CODE_FILES[i]; i++)
        ok = add_file(files, folder, CODE_FILES[i], NULL, true, error);
    return ok;
}

static bool add_template(json_t *templates, ModelFolder *folder, const char *file, const char *name,
                         Error *error) {
    char *text = NULL;
    const bool ok = read_text(folder, file, &text, NULL, error) &&
                    (!text || json_object_set_new(templates, name, json_string(text)) == 0 ||
                     fail_input(error, "%s/%s is not UTF-8 text", folder->name, file));
    free(text);
    return ok;
}

static bool add_named_templates(json_t *templates, const ModelFolder *folder, Error *error) {
    char *path = string_format("%s/" TEMPLATES_FOLDER, folder->path);
    ModelFolder inner = {.path = path, .name = path};
    StringList files = {0};
    bool ok = !path_is_folder(path) || folder_list(path, &files, error);
    for (size_t i = 0; ok && i < files.count; i++) {
        const char *file = files.items[i];
        if (!ends_with(file, ".jinja"))
            continue;
        char *name = string_format("%.*s", (int)(strlen(file) - strlen(".jinja")), file);
        ok = add_template(templates, &inner, file, name, error);
        free(name);
    }
    string_list_free(&files);
    free(path);
    return ok;
}

// The config's `chat_template` holds either one template or a list of named templates.
static json_t *templates_of_config(const json_t *config) {
    json_t *given = json_object_get(config, "chat_template"), *templates = json_object();
    if (json_string_length(given))
        json_object_set(templates, "default", given);
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *entry = json_array_get(given, i);
        json_t *text = json_object_get(entry, "template");
        if (json_is_string(text))
            json_object_set(templates, json_get_string(entry, "name"), text);
    }
    return templates;
}

// If there are any template files, the config's `chat_template` is ignored.
static bool read_templates(ConfigFiles *files, ModelFolder *folder, bool is_version_1,
                           Error *error) {
    files->templates = json_object();
    const bool ok = add_template(files->templates, folder, TEMPLATE_FILE, "default", error) &&
                    (is_version_1 || add_named_templates(files->templates, folder, error));
    if (!json_object_size(files->templates)) {
        json_decref(files->templates);
        files->templates = templates_of_config(files->config);
    }
    json_object_del(files->config, "chat_template");
    return ok;
}

// From data.version 2 on, legacy token files apply only if the config lacks `added_tokens_decoder`.
bool config_files_read(ConfigFiles *files, ModelFolder *folder, bool is_version_1, Error *error) {
    if (!read_text(folder, CONFIG_FILE, &files->config_text, &files->config, error))
        return false;
    const bool lists_tokens = json_object_get(files->config, "added_tokens_decoder");
    return add_file(files, folder, SPECIAL_TOKENS_FILE,
                    is_version_1 || !lists_tokens ? &files->special_tokens : NULL, !is_version_1,
                    error) &&
           (is_version_1 || lists_tokens ||
            add_file(files, folder, ADDED_TOKENS_FILE, &files->added_tokens, true, error)) &&
           read_templates(files, folder, is_version_1, error);
}

static bool add_vocabulary(ConfigFiles *files, ModelFolder *model, const char *name, Error *error) {
    char *path, *text = NULL;
    const bool ok = model_folder_find(model, name, &path, error) &&
                    (!path || (text = file_read(path, 1 << 30, &(int64_t){0}, error)));
    if (text)
        config_files_keep(files, name, text);
    free(path);
    return ok;
}

bool config_files_read_all(ConfigFiles *files, ModelFolder *model, Error *error) {
    return add_vocabulary(files, model, JSON_FILE, error) &&
           add_vocabulary(files, model, RANK_FILE, error) &&
           config_files_add_code(files, model, error) &&
           config_files_read(files, model, false, error);
}

void config_files_free(ConfigFiles *files) {
    string_list_free(&files->names);
    string_list_free(&files->texts);
    json_decref(files->config);
    json_decref(files->special_tokens);
    json_decref(files->added_tokens);
    free(files->config_text);
    json_decref(files->templates);
    *files = (ConfigFiles){0};
}

static bool save_text(const char *folder, const char *name, const char *text, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    const bool ok = file_replace(path, text, error);
    free(path);
    return ok;
}

static bool save_config(const ConfigFiles *files, const json_t *config, const char *folder,
                        Error *error) {
    json_t *original =
        files->config_text ? parse_config(files->config_text, CONFIG_FILE, error) : NULL;
    char *text = json_equal(original, config) ? string_copy(files->config_text)
                                              : json_dumps(config, JSON_INDENT(2));
    const bool ok =
        (!original && !json_object_size(config)) || save_text(folder, CONFIG_FILE, text, error);
    free(text);
    json_decref(original);
    return ok;
}

// Libraries disagree on which file takes precedence, so each template is saved only once: a single
// template in chat_template.jinja, and named templates in the config.
bool config_files_save(const ConfigFiles *files, json_t *templates, const char *folder,
                       Error *error) {
    json_t *list = json_array(), *text;
    json_t *config = files->config ? json_copy(files->config) : json_object();
    const char *single =
        json_object_size(templates) == 1 ? json_get_string(templates, "default") : NULL;
    const char *name;
    json_object_foreach (templates, name, text)
        json_array_append_new(list, json_pack("{s:s, s:O}", "name", name, "template", text));
    if (!single && json_array_size(list))
        json_object_set(config, "chat_template", list);
    bool ok = folder_create(folder, error) && save_config(files, config, folder, error) &&
              (!single || save_text(folder, TEMPLATE_FILE, single, error));
    for (size_t i = 0; ok && i < files->names.count; i++)
        ok = save_text(folder, files->names.items[i], files->texts.items[i], error);
    json_decref(config);
    json_decref(list);
    json_decref(templates);
    return ok;
}
