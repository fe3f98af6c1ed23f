// Finding a tokenizer's files, and saving them again.
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"
#include "io/tokenizer/internal.h"

enum { NEWEST_DATA_VERSION = 2 };

// With these, transformers loads a rank file. Moxie only copies them.
static const char *const CODE[] = {"tokenization_kimi.py", "tokenization_moonshot.py",
                                   "tool_declaration_ts.py"};

static bool add_code(ConfigFiles *files, ModelFolder *folder, Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(CODE); i++)
        ok = config_files_add(files, folder, CODE[i], error);
    return ok;
}

// Takes over the main file's `text`. `folder`, unless NULL, has the files that go with it.
static bool load(Tokenizer *tokenizer, char *text, const char *path, ModelFolder *folder,
                 const Notes *notes, Error *error) {
    const bool is_json = text[strspn(text, " \t\r\n")] == '{';
    ConfigFiles *files = &tokenizer->files;
    tokenizer->is_rank_file = !is_json;
    config_files_keep(files, is_json ? JSON_FILE : RANK_FILE, text);
    return (!folder || (config_files_read(files, folder, tokenizer->is_version_1, error) &&
                        (is_json || add_code(files, folder, error)))) &&
           (is_json ? tokenizer_read_json(tokenizer, text, path, notes, error)
                    : tokenizer_read_ranks(tokenizer, text, path, files->config, notes, error)) &&
           tokenizer_finish(tokenizer, path, notes, error) &&
           tokenizer_configure(tokenizer, path, notes, error);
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

// Whether a run's recipe has that line.
static bool recipe_has(const char *run, const char *line) {
    char *path = string_format("%s/recipe.yaml", run), *whole = string_format("\n%s\n", line);
    char *recipe = text_read(path, LARGEST_COMPANION, &(Error){0});
    const bool found = recipe && strstr(recipe, whole);
    free(recipe);
    free(whole);
    free(path);
    return found;
}

// The first version of the recipe had no data.version.
int64_t run_data_version(const char *folder) {
    const bool is_first =
        is_run(folder) && (recipe_has(folder, "version: 1") || recipe_has(folder, "  version: 1"));
    return is_first ? 1 : NEWEST_DATA_VERSION;
}

// A run of bytes need keep no tokenizer. Its recipe says so, with or without quotes.
static bool load_run(Tokenizer *tokenizer, const char *run, const Notes *notes, Error *error) {
    char *base = string_format("%s/base", run);
    const bool is_bytes = !has_tokenizer(base) && (recipe_has(run, "  tokenizer: \"bytes\"") ||
                                                   recipe_has(run, "  tokenizer: bytes"));
    tokenizer->is_version_1 |= run_data_version(run) == 1; // its model knows those ids
    const bool ok = is_bytes ? load(tokenizer, bytes_as_json(), run, NULL, notes, error)
                             : load_folder(tokenizer, base, notes, error);
    free(base);
    return ok || fail_within(error, "the run's tokenizer");
}

Tokenizer *tokenizer_open(const char *name, const Notes *notes, Error *error) {
    return tokenizer_open_for(name, NEWEST_DATA_VERSION, notes, error);
}

Tokenizer *tokenizer_open_for(const char *name, int64_t data_version, const Notes *notes,
                              Error *error) {
    Tokenizer *tokenizer = allocate(1, sizeof *tokenizer);
    tokenizer->is_version_1 = tokenizer->guesses_template = data_version == 1;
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

bool tokenizer_save(const Tokenizer *tokenizer, const ChatFormat *chat, const char *folder,
                    Error *error) {
    if (tokenizer->is_rank_file && folder_has(folder, JSON_FILE))
        return fail_input(error, "%s has a " JSON_FILE ", which would hide this tokenizer", folder);
    return config_files_save(&tokenizer->files, chat, folder, error);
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

bool tokenizer_copy(ModelFolder *model, const char *folder, Error *error) {
    ConfigFiles files = {0};
    const bool ok = add_vocabulary(&files, model, JSON_FILE, error) &&
                    add_vocabulary(&files, model, RANK_FILE, error) &&
                    add_code(&files, model, error) &&
                    config_files_read(&files, model, false, error) &&
                    config_files_save(&files, NULL, folder, error);
    config_files_free(&files);
    return ok;
}

bool is_tokenizer_file(const char *name) {
    static const char *const NAMES[] = {
        JSON_FILE,         RANK_FILE,     CONFIG_FILE,           SPECIAL_TOKENS_FILE,
        ADDED_TOKENS_FILE, TEMPLATE_FILE, REPLACED_TEMPLATE_FILE};
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        found |= strcmp(name, NAMES[i]) == 0;
    for (size_t i = 0; i < COUNT_OF(CODE); i++)
        found |= strcmp(name, CODE[i]) == 0;
    return found;
}

bool tokenizer_check_destination(const char *folder, Error *error) {
    return !folder_has(folder, TEMPLATES_FOLDER) ||
           fail_input(error,
                      "%s has " TEMPLATES_FOLDER ", which would hide the model's chat "
                      "template; remove that, or choose another folder",
                      folder);
}
