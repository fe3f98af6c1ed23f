#include "io/tokenizer/tokenizer.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/text.h"
#include "io/tokenizer/internal.h"

enum { NEWEST_DATA_VERSION = 2 };

static bool is_bytes(const Tokenizer *tokenizer) {
    for (int32_t byte = 0; byte < 256; byte++) {
        if (tokenizer->merges.byte_tokens[byte] != byte)
            return false;
    }
    return tokenizer_size(tokenizer) == 256 && !tokenizer->pre.adds_space &&
           !tokenizer->applies_nfc && !tokenizer->added[0].count && !tokenizer->added[1].count;
}

static bool tokenizer_finish(Tokenizer *tokenizer, const char *path, const Notes *notes,
                             Error *error) {
    merges_index(&tokenizer->merges, &tokenizer->vocabulary);
    tokenizer->is_bytes = is_bytes(tokenizer);
    int missing = 0;
    for (int byte = 0; byte < 0xF5; byte++) // UTF-8 never uses C0, C1, or F5 and above
        missing += tokenizer->merges.byte_tokens[byte] == NO_TOKEN && byte != 0xC0 && byte != 0xC1;
    if (missing)
        note(notes, "%s has no token for %d of the bytes that text can hold, and drops them", path,
             missing);
    return pre_tokenizer_compile(&tokenizer->pre, error) || fail_with_context(error, "%s", path);
}

void tokenizer_close(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    added_tokens_free(&tokenizer->added[0]);
    added_tokens_free(&tokenizer->added[1]);
    pre_tokenizer_free(&tokenizer->pre);
    vocabulary_free(&tokenizer->vocabulary);
    merges_free(&tokenizer->merges);
    tokens_free(&tokenizer->prefix);
    config_files_free(&tokenizer->files);
    free(tokenizer);
}

int64_t tokenizer_size(const Tokenizer *tokenizer) {
    return (int64_t)tokenizer->vocabulary.size;
}

bool tokenizer_is_bytes(const Tokenizer *tokenizer) {
    return tokenizer->is_bytes;
}

static uint64_t with_number(uint64_t hash, uint64_t number) {
    const uint64_t stored = htole64(number);
    return XXH3_64bits_withSeed(&stored, sizeof stored, hash);
}

static uint64_t with_text(uint64_t hash, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), hash);
}

uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer) {
    if (tokenizer->is_bytes)
        return with_text(0, "bytes");
    uint64_t hash = with_number(0, tokenizer->ignores_merges);
    for (int32_t id = 0; id < tokenizer_size(tokenizer); id++) {
        size_t size;
        const char *bytes = tokenizer_text(tokenizer, id, &size);
        hash = XXH3_64bits_withSeed(bytes, size, hash);
    }
    for (size_t i = 0; i < tokenizer->merges.count; i++) {
        const Merge merge = tokenizer->merges.list[i];
        hash = with_number(hash, (uint64_t)merge.left << 32 | (uint64_t)merge.right);
    }
    const PreTokenizer *pre = &tokenizer->pre;
    for (size_t i = 0; i < pre->count; i++)
        hash = with_text(hash, pre->patterns[i].source);
    hash = with_number(hash, pre->adds_space ? 1 + pre->patterns_before_space : 0);
    if (tokenizer->applies_nfc)
        hash = with_text(hash, "NFC");

    // The hashes are summed to ignore order, since transformers reorders added tokens when it saves
    // their `normalized` flags.
    for (const AddedTokens *added = tokenizer->added; added < tokenizer->added + 2; added++) {
        for (size_t i = 0; i < added->count; i++)
            hash += with_text((uint64_t)added->tokens[i].id, added->tokens[i].text);
    }
    return hash;
}

int32_t tokenizer_added_token(const Tokenizer *tokenizer, const char *text) {
    return added_tokens_find(tokenizer->added, text);
}

Tokens tokenizer_added_ids(const Tokenizer *tokenizer) {
    Tokens ids = {0};
    for (const AddedTokens *added = tokenizer->added; added < tokenizer->added + 2; added++) {
        for (size_t i = 0; i < added->count; i++)
            tokens_append(&ids, added->tokens[i].id);
    }
    return ids;
}

int32_t tokenizer_bos(const Tokenizer *tokenizer) {
    return tokenizer->bos;
}

int32_t tokenizer_eos(const Tokenizer *tokenizer) {
    return tokenizer->eos;
}

const Tokens *tokenizer_prefix(const Tokenizer *tokenizer) {
    return &tokenizer->prefix;
}

const char *tokenizer_text(const Tokenizer *tokenizer, int32_t id, size_t *size) {
    return vocabulary_text(&tokenizer->vocabulary, id, size);
}

// Takes ownership of `text`, the vocabulary file. `folder` holds the config files, or is NULL.
static bool load(Tokenizer *tokenizer, char *text, const char *path, ModelFolder *folder,
                 const Notes *notes, Error *error) {
    const bool is_json = text[strspn(text, " \t\r\n")] == '{';
    ConfigFiles *files = &tokenizer->files;
    tokenizer->is_rank_file = !is_json;
    config_files_keep(files, is_json ? JSON_FILE : RANK_FILE, text);
    return (!folder || (config_files_read(files, folder, tokenizer->is_version_1, error) &&
                        (is_json || config_files_add_code(files, folder, error)))) &&
           (is_json ? tokenizer_read_json(tokenizer, text, path, notes, error)
                    : tokenizer_read_ranks(tokenizer, text, path, files->config, notes, error)) &&
           tokenizer_finish(tokenizer, path, notes, error) &&
           tokenizer_configure(tokenizer, path, notes, error);
}

// Gives a clear error for a Git LFS pointer or a SentencePiece model, which are common mistakes.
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
    // A SentencePiece protobuf starts with a vocabulary entry 9 bytes longer than its text.
    if (start[0] == '\n' && start[2] == '\n' && start[1] > '\n' && start[1] < ' ' &&
        start[3] == start[1] - 9)
        return fail_input(error, "%s: SentencePiece " ONLY_BPE, path);
    return ok;
}

static bool load_file(Tokenizer *tokenizer, const char *path, ModelFolder *folder, Error *error) {
    if (!check_start(path, error))
        return false;
    char *text = text_read(path, MAX_VOCABULARY_BYTES, error);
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

// The hub's cache links files to blobs, so config files are sought beside the link, not its target.
static bool load_path(Tokenizer *tokenizer, const char *name, const Notes *notes, Error *error) {
    char *path = path_absolute_keep_link(name), *parent = path_beside(path, ".");
    ModelFolder folder;
    const bool ok = model_folder_open(&folder, parent, notes, error) &&
                    load_file(tokenizer, path, &folder, error);
    model_folder_close(&folder);
    free(path);
    free(parent);
    return ok;
}

static bool recipe_has(const char *run, const char *line) {
    char *path = string_format("%s/recipe.yaml", run), *whole = string_format("\n%s\n", line);
    char *recipe = text_read(path, MAX_CONFIG_BYTES, &(Error){0});
    const bool found = recipe && strstr(recipe, whole);
    free(recipe);
    free(whole);
    free(path);
    return found;
}

// Returns 1 if data.version (the indented line) is 1, or if the recipe's own version is 1, which
// predates data.version.
int64_t run_data_version(const char *folder) {
    const bool is_first =
        is_run(folder) && (recipe_has(folder, "version: 1") || recipe_has(folder, "  version: 1"));
    return is_first ? 1 : NEWEST_DATA_VERSION;
}

// A run with the byte tokenizer may store no tokenizer files, so its recipe is checked instead.
static bool load_run(Tokenizer *tokenizer, const char *run, const Notes *notes, Error *error) {
    char *base = string_format("%s/base", run);
    const bool is_bytes = !has_tokenizer(base) && (recipe_has(run, "  tokenizer: \"bytes\"") ||
                                                   recipe_has(run, "  tokenizer: bytes"));
    tokenizer->is_version_1 |= run_data_version(run) == 1; // the ids must match those in training
    const bool ok = is_bytes ? load(tokenizer, bytes_as_json(), run, NULL, notes, error)
                             : load_folder(tokenizer, base, notes, error);
    free(base);
    return ok || fail_with_context(error, "the run's tokenizer");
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

bool is_tokenizer_file(const char *name) {
    static const char *const NAMES[] = {JSON_FILE,
                                        RANK_FILE,
                                        CONFIG_FILE,
                                        SPECIAL_TOKENS_FILE,
                                        ADDED_TOKENS_FILE,
                                        TEMPLATE_FILE,
                                        REPLACED_TEMPLATE_FILE,
                                        (GENERIC_FILE),
                                        NULL};
    return text_is_among(name, NAMES) || text_is_among(name, CODE_FILES);
}

bool tokenizer_check_destination(const char *folder, Error *error) {
    return !folder_has(folder, TEMPLATES_FOLDER) ||
           fail_input(error,
                      "%s has " TEMPLATES_FOLDER ", which would override the model's chat "
                      "template; remove it, or choose another folder",
                      folder);
}
