// Finding a tokenizer's files, and saving them again.
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "hub/model_folder.h"
#include "tokenizer/internal.h"

enum { LARGEST_COMPANION = 32 << 20, MOST_LONG_NUMBERS = 8 };

#define SPECIAL_TOKENS_FILE "special_tokens_map.json"

// Returns `text`, which the tokenizer now owns.
static const char *keep_file(Tokenizer *tokenizer, const char *name, char *text) {
    string_list_take(&tokenizer->file_names, string_copy(name));
    string_list_take(&tokenizer->file_texts, text);
    return text;
}

// Python takes a key twice, and transformers writes 10^30 in full for a length that has no limit.
static json_t *parse_config(const char *text, const char *path, Error *error) {
    if (!json_check_size(text, strlen(text), LARGEST_COMPANION, error)) {
        error_prefix(error, "%s", path);
        return NULL;
    }
    char *mended = string_copy(text);
    json_error_t problem;
    json_t *config;
    for (int mends = 0; !(config = json_loads(mended, 0, &problem)) &&
                        starts_with(problem.text, "too big") && mends < MOST_LONG_NUMBERS;
         mends++) {
        char *longer =
            string_format("%.*s.0%s", problem.position, mended, mended + problem.position);
        free(mended);
        mended = longer;
    }
    if (!json_is_object(config)) {
        json_decref(config);
        config = json_object_parse(mended, path, LARGEST_COMPANION, error); // to say what is wrong
    }
    free(mended);
    return config;
}

// Keeps the folder's file of that name, if it has one. `json`, unless NULL, gets it parsed.
static bool keep_companion(Tokenizer *tokenizer, ModelFolder *folder, const char *name,
                           json_t **json, Error *error) {
    char *path = NULL;
    if (!model_folder_find(folder, name, &path, error))
        return false;
    if (!path)
        return true;
    char *text = text_read(path, LARGEST_COMPANION, error);
    if (text)
        keep_file(tokenizer, name, text);
    const bool ok = text && (!json || (*json = parse_config(text, path, error)));
    free(path);
    return ok;
}

static bool keep_companions(Tokenizer *tokenizer, ModelFolder *folder, bool is_json,
                            json_t **config, json_t **map, Error *error) {
    // With these, transformers loads a rank file. Moxie only copies them.
    static const char *const CODE[] = {"tokenization_kimi.py", "tokenization_moonshot.py",
                                       "tool_declaration_ts.py"};
    bool ok = keep_companion(tokenizer, folder, CONFIG_FILE, config, error) &&
              keep_companion(tokenizer, folder, SPECIAL_TOKENS_FILE, map, error) &&
              keep_companion(tokenizer, folder, "chat_template.jinja", NULL, error);
    for (size_t i = 0; ok && !is_json && i < COUNT_OF(CODE); i++)
        ok = keep_companion(tokenizer, folder, CODE[i], NULL, error);
    return ok;
}

static void replace_config(Tokenizer *tokenizer, const json_t *config) {
    char *text = json_dumps(config, JSON_INDENT(2));
    for (size_t i = 0; i < tokenizer->file_names.count; i++) {
        if (strcmp(tokenizer->file_names.items[i], CONFIG_FILE) == 0) {
            free(tokenizer->file_texts.items[i]);
            tokenizer->file_texts.items[i] = text;
            return;
        }
    }
    keep_file(tokenizer, CONFIG_FILE, text);
}

// Takes over the main file's `text`. `folder`, unless NULL, has the files that go with it.
static bool load(Tokenizer *tokenizer, char *text, const char *path, ModelFolder *folder,
                 const Notes *notes, Error *error) {
    const bool is_json = text[strspn(text, " \t\r\n")] == '{';
    keep_file(tokenizer, is_json ? JSON_FILE : RANK_FILE, text);
    json_t *config = NULL, *map = NULL;
    const bool ok =
        (!folder || keep_companions(tokenizer, folder, is_json, &config, &map, error)) &&
        (is_json ? tokenizer_read_json(tokenizer, text, path, notes, error)
                 : tokenizer_read_ranks(tokenizer, text, path, config, notes, error)) &&
        tokenizer_finish(tokenizer, path, notes, error);
    config = config ? config : json_object();
    if (ok && tokenizer_configure(tokenizer, config, map, path, notes))
        replace_config(tokenizer, config);
    json_decref(config);
    json_decref(map);
    return ok;
}

// Names two files that are easily taken for a tokenizer that can be read.
static bool check_start(const char *path, Error *error) {
    static const char LFS[] = "version https://git-lfs";
    int64_t size;
    char start[sizeof LFS] = "";
    const int fd = file_open_input(path, &size, error);
    if (fd < 0)
        return false;
    const bool ok = file_read_at(fd, path, 0, start, min_i64(size, sizeof start - 1), error);
    close(fd);
    if (strcmp(start, LFS) == 0)
        return fail_input(error, "%s is a Git LFS pointer; `git lfs pull` gets the file", path);
    // A protocol buffer whose first piece has a text, and then a score and a type in 9 bytes.
    if (start[0] == '\n' && start[2] == '\n' && start[1] > '\n' && start[1] < ' ' &&
        start[3] == start[1] - 9)
        return fail_input(error, "%s: SentencePiece " ONLY_BPE, path);
    return ok;
}

static bool load_file(Tokenizer *tokenizer, const char *path, ModelFolder *folder, Error *error) {
    if (!check_start(path, error))
        return false;
    char *text = text_read(path, LARGEST_FILE, error);
    return text && load(tokenizer, text, path, folder, folder->notes, error);
}

static bool has_tokenizer(const char *folder) {
    return folder_has(folder, JSON_FILE) || folder_has(folder, RANK_FILE);
}

static bool is_run(const char *folder) {
    return folder_has(folder, "recipe.yaml") && !has_tokenizer(folder) &&
           (folder_has(folder, "metrics.jsonl") || folder_has(folder, "metrics") ||
            folder_has(folder, "checkpoints") || folder_has(folder, "base"));
}

static bool load_folder(Tokenizer *tokenizer, const char *name, const Notes *notes, Error *error) {
    ModelFolder folder;
    char *path = NULL;
    bool ok = model_folder_open(&folder, name, notes, error) &&
              model_folder_find(&folder, JSON_FILE, &path, error) &&
              (path || model_folder_find(&folder, RANK_FILE, &path, error));
    if (ok && !path)
        ok = fail_input(error, "%s has no " JSON_FILE " or " RANK_FILE "%s", folder.name,
                        folder_has(folder.path, "tokenizer.model")
                            ? "; SentencePiece's tokenizer.model is not supported"
                            : "");
    ok = ok && load_file(tokenizer, path, &folder, error);
    free(path);
    model_folder_close(&folder);
    return ok;
}

// The hub's cache links a snapshot's files to nameless ones, so the folder is that of the link.
static bool load_path(Tokenizer *tokenizer, const char *name, const Notes *notes, Error *error) {
    char *path = path_among_neighbours(name), *parent = path_beside(path, ".");
    ModelFolder folder;
    const bool ok = model_folder_open(&folder, parent, notes, error) &&
                    load_file(tokenizer, path, &folder, error);
    model_folder_close(&folder);
    free(path);
    free(parent);
    return ok;
}

// A run of bytes need keep no tokenizer. Its recipe says so, with or without quotes.
static bool load_run(Tokenizer *tokenizer, const char *run, const Notes *notes, Error *error) {
    char *base = string_format("%s/base", run), *path = string_format("%s/recipe.yaml", run);
    char *recipe = has_tokenizer(base) ? NULL : text_read(path, LARGEST_COMPANION, &(Error){0});
    const bool is_bytes = recipe && (strstr(recipe, "\n  tokenizer: \"bytes\"\n") ||
                                     strstr(recipe, "\n  tokenizer: bytes\n"));
    const bool ok = is_bytes ? load(tokenizer, bytes_as_json(), run, NULL, notes, error)
                             : load_folder(tokenizer, base, notes, error);
    free(recipe);
    free(path);
    free(base);
    return ok || fail_within(error, "the run's tokenizer");
}

Tokenizer *tokenizer_open(const char *name, const Notes *notes, Error *error) {
    Tokenizer *tokenizer = allocate(1, sizeof *tokenizer);
    char *path = path_absolute(name);
    bool ok;
    if (strcasecmp(name, "bytes") == 0)
        ok = load(tokenizer, bytes_as_json(), name, NULL, notes, error);
    else if (is_run(path))
        ok = load_run(tokenizer, path, notes, error);
    else if (path_is_folder(path))
        ok = load_folder(tokenizer, path, notes, error);
    else if (path_exists(path))
        ok = load_path(tokenizer, name, notes, error);
    else if (hub_is_name(name))
        ok = load_folder(tokenizer, name, notes, error);
    else
        ok = fail_input(
            error, "the tokenizer %s is not a file, a folder, a model on the hub or `bytes`", name);
    free(path);
    if (ok)
        return tokenizer;
    tokenizer_close(tokenizer);
    return NULL;
}

bool tokenizer_save(const Tokenizer *tokenizer, const char *folder, Error *error) {
    if (strcmp(tokenizer->file_names.items[0], RANK_FILE) == 0 && folder_has(folder, JSON_FILE))
        return fail_input(error, "%s has a " JSON_FILE ", which would hide this tokenizer", folder);
    bool ok = folder_create(folder, error);
    for (size_t i = 0; ok && i < tokenizer->file_names.count; i++) {
        char *path = string_format("%s/%s", folder, tokenizer->file_names.items[i]);
        ok = file_replace(path, tokenizer->file_texts.items[i], error);
        free(path);
    }
    return ok;
}
