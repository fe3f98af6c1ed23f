#include "data/prepare.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "data/cache.h"
#include "data/lock.h"
#include "data/tokenize.h"

// Raise it when the same input would give other tokens, so that caches are made again.
enum { PREPARATION_VERSION = 1 };

static bool choose_chat(const Intake *intake, Inputs inputs, const ChatFormat **chat,
                        Error *error) {
    const Input *first = inputs.items;
    REQUIRE(first);
    const bool has_conversations = first->kind == INPUT_CONVERSATIONS;
    for (const Input *input = first; input < first + inputs.count; input++) {
        if ((input->kind == INPUT_CONVERSATIONS) != has_conversations)
            return has_conversations ? refuse_mixture(first->path, input->path, error)
                                     : refuse_mixture(input->path, first->path, error);
    }
    *chat = has_conversations
                ? chat_format_find(intake->recipe->data.chat, intake->tokenizer, error)
                : NULL;
    return *chat || !has_conversations || fail_within(error, "%s", first->path);
}

static bool write_dataset(const char *prefix, Intake *intake, Inputs inputs, const ChatFormat *chat,
                          int64_t *tokens, Error *error) {
    Sidecar sidecar = {string_copy(intake_tokenizer_name(intake)),
                       tokenizer_fingerprint(intake->tokenizer),
                       chat ? string_copy(chat_format_name(chat)) : NULL};
    if (!chat && intake_document_end(intake, true) == NO_TOKEN)
        note(intake->notes, "the tokenizer names no EOS token, so nothing marks a document's end; "
                            "a tokenizer_config.json beside it can name one");
    TokenWriter writer;
    const bool ok =
        writer_open(&writer, prefix, tokenizer_size(intake->tokenizer), chat, error) &&
        tokenize_inputs(&writer, intake, inputs, chat, &sidecar.empty_documents, error) &&
        (writer.tokens || fail_input(error, "%s has no text", inputs.items->path)) &&
        writer_finish(&writer, intake, &sidecar, error);
    *tokens = writer.tokens;
    sidecar_free(&sidecar);
    writer_close(&writer);
    return ok;
}

static bool lock_dataset(Lock *lock, Intake *intake, const char *prefix, LockedWork work,
                         Error *error) {
    char *path = string_format("%s.idx.lock", prefix);
    const bool ok = lock_take(lock, intake, path, work, error);
    free(path);
    return ok;
}

// Of all that the tokens depend on.
static bool find_key(Intake *intake, Inputs inputs, const ChatFormat *chat, uint64_t *key,
                     Error *error) {
    char *method = string_format("%d %llx %d %s %s", PREPARATION_VERSION,
                                 (unsigned long long)tokenizer_fingerprint(intake->tokenizer),
                                 intake_document_end(intake, true),
                                 chat ? chat_format_name(chat) : "documents",
                                 chat ? chat_template(chat) : intake_field(intake));
    *key = XXH3_64bits(method, strlen(method));
    free(method);
    StringList paths = {0};
    for (size_t i = 0; i < inputs.count; i++) {
        string_list_take(&paths, string_copy(inputs.items[i].path));
        *key = XXH3_64bits_withSeed(&inputs.items[i].kind, sizeof(InputKind), *key);
    }
    uint64_t content = 0;
    const bool ok = cache_hash_files(intake, paths, &content, error);
    *key = XXH3_64bits_withSeed(&content, sizeof content, *key);
    string_list_free(&paths);
    return ok;
}

static bool reopen(TokenFile *file, Intake *intake, const char *prefix, Error *error) {
    token_file_close(file);
    return token_file_open(file, intake, prefix, error);
}

typedef struct {
    TokenFile *file;
    Intake *intake;
    const char *prefix;
} CacheEntry;

static bool is_whole(void *context) {
    const CacheEntry *entry = context;
    return reopen(entry->file, entry->intake, entry->prefix, &(Error){0});
}

// An entry that is damaged is made again, like one that is missing.
static bool fill_cache(TokenFile *file, Intake *intake, Inputs inputs, const ChatFormat *chat,
                       const char *prefix, Error *error) {
    const char *first = inputs.items->path;
    const LockedWork work = {first, is_whole, &(CacheEntry){file, intake, prefix}};
    Lock lock;
    if (!cache_create(intake, error) || !lock_dataset(&lock, intake, prefix, work, error))
        return false;
    bool ok = reopen(file, intake, prefix, error);
    if (!ok) {
        note(intake->notes, "tokenizing %s%s, once, into %s.bin", first,
             inputs.count > 1 ? " and the files after it" : "", prefix);
        ok = write_dataset(prefix, intake, inputs, chat, &(int64_t){0}, error) &&
             reopen(file, intake, prefix, error);
    }
    lock_release(&lock, ok ? NULL : error);
    return ok;
}

bool prepare_cached(TokenFile *file, Intake *intake, Inputs inputs, Error *error) {
    *file = (TokenFile){0};
    const ChatFormat *chat = NULL;
    uint64_t key;
    if (!choose_chat(intake, inputs, &chat, error) || !find_key(intake, inputs, chat, &key, error))
        return false;
    char *prefix = cache_path(intake, key, "");
    const bool ok = token_file_open(file, intake, prefix, &(Error){0}) ||
                    fill_cache(file, intake, inputs, chat, prefix, error);
    free(prefix);
    free(file->path);
    file->path = string_copy(inputs.items->path);
    return ok;
}

static bool check_destination(const char *out, const char *prefix, Error *error) {
    if (out[strlen(out) - 1] == '/' || path_is_folder(prefix))
        return fail_input(
            error,
            "%s is a folder, but a dataset needs the start of its files' names, such as %s%sdata",
            out, out, out[strlen(out) - 1] == '/' ? "" : "/");
    if (path_exists(prefix)) // data.path=PREFIX would read that file
        return fail_input(error, "%s is a file; choose a prefix that is not", prefix);
    for (DatasetFile kind = 0; kind < FILE_SIDECAR; kind++) {
        if (dataset_file_exists(prefix, kind) && !dataset_file_exists(prefix, FILE_SIDECAR))
            return fail_input(error,
                              "%s%s holds what Moxie did not write; remove it, or choose another "
                              "prefix",
                              prefix, DATASET_EXTENSIONS[kind]);
    }
    return true;
}

static bool list_unprepared(Inputs *inputs, Intake *intake, const char *prefix, Error *error) {
    const StringList *paths = &intake->recipe->data.path;
    for (size_t i = 0; i < paths->count; i++) {
        if (!inputs_add(inputs, intake, paths->items[i], prefix, error))
            return false;
    }
    bool has_documents = false;
    for (size_t i = 0; i < inputs->count; i++) {
        if (inputs->items[i].kind == INPUT_PREPARED)
            return fail_input(error, "%s is prepared already; data.path can list several datasets",
                              inputs->items[i].path);
        has_documents |= inputs->items[i].kind == INPUT_DOCUMENTS;
    }
    inputs_note_idle_field(intake, has_documents);
    return true;
}

// With the links in its folder resolved, as they are in the paths of the inputs.
static char *absolute_prefix(const char *out) {
    char *beside = path_beside(out, "."), *folder = path_absolute(beside);
    const char *slash = strrchr(out, '/'), *name = slash ? slash + 1 : out,
               *dot = strrchr(name, '.');
    const bool is_of_file =
        dot && dot > name && (strcmp(dot, ".bin") == 0 || strcmp(dot, ".idx") == 0);
    char *prefix = string_format("%s/%.*s", folder,
                                 (int)(is_of_file ? (size_t)(dot - name) : strlen(name)), name);
    free(folder);
    free(beside);
    return prefix;
}

static bool create_destination(const char *out, Prepared *prepared, Error *error) {
    char *folder = path_beside(prepared->prefix, ".");
    const bool ok = folder_create(folder, error);
    free(folder);
    free(prepared->prefix);
    prepared->prefix = absolute_prefix(out);
    return ok;
}

bool prepare_to(const char *out, Intake *intake, Prepared *prepared, Error *error) {
    *prepared = (Prepared){absolute_prefix(out)};
    Inputs inputs = {0};
    const ChatFormat *chat = NULL;
    Lock lock;
    bool ok = check_destination(out, prepared->prefix, error) &&
              (list_unprepared(&inputs, intake, prepared->prefix, error) ||
               fail_within(error, "data.path")) &&
              choose_chat(intake, inputs, &chat, error) &&
              create_destination(out, prepared, error) &&
              lock_dataset(&lock, intake, prepared->prefix, (LockedWork){prepared->prefix}, error);
    if (ok) {
        ok = write_dataset(prepared->prefix, intake, inputs, chat, &prepared->tokens, error);
        lock_release(&lock, NULL); // whoever waits may have other inputs
    }
    inputs_free(&inputs);
    return ok;
}
