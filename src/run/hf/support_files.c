#include "run/hf/support_files.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "config/hub_name.h"
#include "run/hf/generation_config.h"

bool is_support_file(const char *file) {
    return strcmp(file, GENERATION_CONFIG) == 0 || is_tokenizer_file(file);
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
                      file_replace_in(staging->partial, file, text, error)));
    free(text);
    free(path);
    return ok;
}

// Returns the Python files that the config's auto_map names. An entry has the form MODULE.CLASS. An
// entry that starts with "REPOSITORY--" refers to another repository's code, and is skipped.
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

bool support_files_have_code(const Staging *staging, const json_t *config) {
    StringList files = code_files(config);
    bool all = true;
    for (size_t i = 0; i < files.count; i++)
        all &= folder_has(staging->partial, files.items[i]);
    string_list_free(&files);
    return all;
}

static bool copy_others(const Staging *staging, WeightSource *source, Error *error) {
    static const char *const OTHERS[] = {GENERATION_CONFIG, "LICENSE", "LICENSE-MODEL"};
    StringList files = code_files(source->config);
    for (size_t i = 0; i < COUNT_OF(OTHERS); i++)
        string_list_add(&files, OTHERS[i]);
    bool ok = true;
    for (size_t i = 0; ok && i < files.count; i++)
        ok = copy_if_present(staging, source, files.items[i], error);
    string_list_free(&files);
    return ok;
}

// Adds the stop tokens to generation_config.json. A stop string that is several tokens is not
// added. It would have to go into stop_strings, and transformers would then refuse to generate
// unless it was also given the tokenizer.
static bool write_stops(const Staging *staging, WeightSource *source, const ModelConfig *model,
                        const Tokenizer *tokenizer, const ChatFormat *chat, Error *error) {
    char *path = staging_path(staging, GENERATION_CONFIG);
    const bool exists = path_exists(path);
    json_t *config = generation_config_read(exists ? path : NULL, source->config, model, error);
    // A model with no stop token gets its tokenizer's EOS, if Moxie can read the tokenizer.
    Tokenizer *copied = config && !tokenizer && !generation_has_stops(config)
                            ? tokenizer_open(staging->partial, NULL, &(Error){0})
                            : NULL;
    if (config && (tokenizer || copied))
        generation_add_stop(config, tokenizer_eos(tokenizer ? tokenizer : copied), model);
    tokenizer_close(copied);
    for (const char *const *stop = chat ? chat_stops(chat) : NULL; config && stop && *stop; stop++)
        generation_add_stop(config, tokenizer_added_token(tokenizer, *stop), model);
    json_t *original = config && exists ? json_load_file(path, 0, NULL) : NULL;
    const bool ok = config ? json_equal(original, config) ||
                                 staging_write_json(staging, GENERATION_CONFIG, config, error)
                           : fail_with_context(error, "the model's %s", GENERATION_CONFIG);
    json_decref(original);
    json_decref(config);
    free(path);
    return ok;
}

void support_files_note_stop_string(const Staging *staging, const Notes *notes) {
    Tokenizer *tokenizer = folder_has(staging->partial, "chat_template.jinja")
                               ? tokenizer_open(staging->partial, NULL, &(Error){0})
                               : NULL;
    ChatFormat *chat = tokenizer ? chat_format_open("auto", tokenizer, &(Error){0}) : NULL;
    const char *stop = chat ? *chat_stops(chat) : NULL;
    if (stop && tokenizer_added_token(tokenizer, stop) == NO_TOKEN)
        note(notes,
             "a reply ends with %s, which is several tokens; pass it to transformers' generate() "
             "in stop_strings, and pass the tokenizer too",
             stop);
    chat_format_close(chat);
    tokenizer_close(tokenizer);
}

// A run with data.version=1 read its tokenizer files by older rules. Its tokenizer is therefore
// opened by those rules and saved again, instead of being copied. Opening may fail if the run used
// mock data; the files are then copied.
static bool copy_tokenizer(const Staging *staging, WeightSource *source, Error *error) {
    if (!source->files.folder.path)
        return true;
    Tokenizer *older = source->step && run_data_version(source->name) == 1 &&
                               folder_has(source->files.folder.path, "tokenizer.json")
                           ? tokenizer_open(source->name, NULL, &(Error){0})
                           : NULL;
    ModelFolder *folder;
    const bool ok = older ? tokenizer_save(older, NULL, staging->partial, error)
                          : source_tokenizer_folder(source, &folder, error) &&
                                tokenizer_copy(folder, staging->partial, error);
    tokenizer_close(older);
    return ok;
}

bool support_files_write(const Staging *staging, WeightSource *source, const ModelConfig *model,
                         const Tokenizer *tokenizer, const ChatFormat *chat, Error *error) {
    REQUIRE(tokenizer || !chat);
    return tokenizer_check_destination(staging->folder, error) &&
           copy_others(staging, source, error) &&
           (tokenizer ? tokenizer_save(tokenizer, chat, staging->partial, error)
                      : copy_tokenizer(staging, source, error)) &&
           write_stops(staging, source, model, tokenizer, chat, error);
}
