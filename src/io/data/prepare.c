#include "io/data/prepare.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"
#include "io/data/cache.h"
#include "io/data/file_sets.h"
#include "io/data/lock.h"
#include "io/data/permissions.h"
#include "io/data/tokenize.h"

// Increase this when the same input would give different tokens, to invalidate caches.
enum { PREPARATION_VERSION = 1 };

static bool choose_chat(const DataContext *context, Inputs inputs, ChatFormat **chat,
                        Error *error) {
    const InputFile *first = inputs.items;
    REQUIRE(first);
    const bool has_conversations = first->kind == INPUT_CONVERSATIONS;
    for (const InputFile *input = first; input < first + inputs.count; input++) {
        if ((input->kind == INPUT_CONVERSATIONS) != has_conversations)
            return has_conversations ? fail_mixed_inputs(first->path, input->path, error)
                                     : fail_mixed_inputs(input->path, first->path, error);
    }
    *chat = has_conversations
                ? chat_format_open(context->recipe->data.chat, context->tokenizer, error)
                : NULL;
    return *chat || !has_conversations || fail_with_context(error, "%s", first->path);
}

static StringList paths_of(Inputs inputs) {
    StringList paths = {0};
    for (size_t i = 0; i < inputs.count; i++)
        string_list_add(&paths, inputs.items[i].path);
    return paths;
}

static mode_t mode_for(Inputs inputs, const char *folder) {
    StringList paths = paths_of(inputs);
    const mode_t mode = mode_like_inputs(paths, folder);
    string_list_free(&paths);
    return mode;
}

static bool write_dataset(const char *prefix, mode_t mode, DataContext *context, Inputs inputs,
                          const ChatFormat *chat, int64_t *tokens, Error *error) {
    Sidecar sidecar = {string_copy(data_tokenizer_name(context->recipe)),
                       tokenizer_fingerprint(context->tokenizer),
                       chat ? string_copy(chat_format_name(chat)) : NULL};
    sidecar.chat_fingerprint = chat ? chat_format_fingerprint(chat) : 0;
    if (!chat && data_context_document_end(context, true) == NO_TOKEN)
        note(context->notes, "the tokenizer names no EOS token, so nothing marks a document's end; "
                             "a tokenizer_config.json beside it can name one");
    IndexedBuilder builder;
    const bool ok =
        builder_open(&builder, prefix, mode, tokenizer_size(context->tokenizer), chat, error) &&
        tokenize_inputs(&builder, context, inputs, chat, &sidecar, error) &&
        (builder.tokens || fail_input(error, "%s has no text", inputs.items->path)) &&
        builder_finish(&builder, context, &sidecar, error);
    *tokens = builder.tokens;
    sidecar_free(&sidecar);
    builder_close(&builder);
    return ok;
}

static bool lock_dataset(DataLock *lock, DataContext *context, const char *prefix, LockedWork work,
                         Error *error) {
    char *path = string_format("%s.idx.lock", prefix);
    const bool ok = data_lock_take(lock, context, path, work, error);
    free(path);
    return ok;
}

static uint64_t add_to_key(uint64_t key, const void *data, size_t size) {
    return XXH3_64bits_withSeed(data, size, key);
}

// Adds the parsing rules to a cache key. data.version 1 keeps its original keys, so that old runs
// find their cache entries.
static uint64_t add_rules(uint64_t key, const DataContext *context, Inputs inputs) {
    const DataSettings *data = &context->recipe->data;
    for (size_t i = 0; i < data->ignore_keys.count; i++)
        key = add_to_key(key, data->ignore_keys.items[i], strlen(data->ignore_keys.items[i]) + 1);
    if (data_is_version_1(context))
        return key;
    for (size_t i = 0; i < inputs.count; i++) {
        key = add_to_key(key, &inputs.items[i].is_encoded, sizeof(bool));
        key = add_to_key(key, &inputs.items[i].format, sizeof(RowFormat));
    }
    for (size_t i = 0; i < data->columns.count; i++)
        key = add_to_key(key, data->columns.items[i], strlen(data->columns.items[i]) + 1);
    const Tokens *prefix = tokenizer_prefix(context->tokenizer);
    key = add_to_key(key, prefix->ids, prefix->count * sizeof *prefix->ids);
    // Lines marked as a test split are accepted in held-out files, but refused in training files.
    key = add_to_key(key, &context->is_held_out, sizeof(bool));
    return add_to_key(key, &data->version, sizeof data->version);
}

// Computes the cache key from everything that the tokens depend on.
static bool find_key(DataContext *context, Inputs inputs, const ChatFormat *chat, uint64_t *key,
                     Error *error) {
    char *method = string_format(
        "%d %llx %d %s %s", PREPARATION_VERSION,
        (unsigned long long)tokenizer_fingerprint(context->tokenizer),
        data_context_document_end(context, true), chat ? chat_format_name(chat) : "documents",
        chat ? format_hash(chat_format_fingerprint(chat)).text : data_context_field(context));
    *key = XXH3_64bits(method, strlen(method));
    free(method);
    for (size_t i = 0; i < inputs.count; i++)
        *key = add_to_key(*key, &inputs.items[i].kind, sizeof(InputKind));
    StringList paths = paths_of(inputs);
    uint64_t content = 0;
    const bool ok = cache_hash_files(context, paths, &content, error);
    *key = add_rules(add_to_key(*key, &content, sizeof content), context, inputs);
    string_list_free(&paths);
    return ok;
}

static bool reopen(IndexedDataset *file, DataContext *context, const char *prefix, Error *error) {
    indexed_close(file);
    const Mapping pin = cache_pin(prefix);
    const bool ok = indexed_open(file, context, prefix, error);
    file->pin = pin;
    return ok;
}

typedef struct {
    IndexedDataset *file;
    DataContext *context;
    const char *prefix;
} CacheEntry;

static bool is_complete(void *argument) {
    const CacheEntry *entry = argument;
    return reopen(entry->file, entry->context, entry->prefix, &(Error){0});
}

static mode_t entry_mode(const DataContext *context, Inputs inputs) {
    char *folder = cache_folder(context);
    const mode_t mode =
        cache_is_shared(folder) ? mode_for(inputs, folder) & ~(mode_t)S_IRWXO : PRIVATE_FILE;
    free(folder);
    return mode;
}

// If another user owns a private entry with this key, the current user's id is added to the key.
static char *entry_prefix(const DataContext *context, uint64_t key) {
    char *sidecar = cache_path(context, key, DATASET_EXTENSIONS[FILE_SIDECAR]);
    const bool is_unreadable = access(sidecar, R_OK) != 0 && errno == EACCES;
    free(sidecar);
    const uid_t user = geteuid();
    return cache_path(context, is_unreadable ? add_to_key(key, &user, sizeof user) : key, "");
}

// Builds the entry under its lock. A damaged entry is rebuilt like a missing one.
static bool fill_cache(IndexedDataset *file, DataContext *context, Inputs inputs,
                       const ChatFormat *chat, const char *prefix, Error *error) {
    const char *first = inputs.items->path;
    const LockedWork work = {first, is_complete, &(CacheEntry){file, context, prefix}};
    DataLock lock;
    if (!cache_create(context, error) || !lock_dataset(&lock, context, prefix, work, error))
        return false;
    bool ok = reopen(file, context, prefix, error);
    if (!ok) {
        note(context->notes, "tokenizing %s%s, once, into %s.bin", first,
             inputs.count > 1 ? " and the files after it" : "", prefix);
        ok = write_dataset(prefix, entry_mode(context, inputs), context, inputs, chat,
                           &(int64_t){0}, error) &&
             reopen(file, context, prefix, error);
    }
    data_lock_release(&lock, ok ? NULL : error);
    return ok;
}

bool prepare_cached(IndexedDataset *file, DataContext *context, Inputs inputs, Error *error) {
    *file = (IndexedDataset){0};
    ChatFormat *chat = NULL;
    uint64_t key;
    if (!choose_chat(context, inputs, &chat, error) ||
        !find_key(context, inputs, chat, &key, error)) {
        chat_format_close(chat);
        return false;
    }
    char *prefix = entry_prefix(context, key);
    const bool ok = reopen(file, context, prefix, &(Error){0}) ||
                    fill_cache(file, context, inputs, chat, prefix, error);
    chat_format_close(chat);
    free(prefix);
    free(file->path);
    file->path = string_copy(inputs.items->path);
    return ok;
}

static bool refuse_to_replace(const char *prefix, const char *extension, Error *error) {
    return fail_input(error, "%s%s was not written by Moxie; remove it, or choose another prefix",
                      prefix, extension);
}

static bool exists_at(const char *prefix, const char *extension) {
    char *path = string_format("%s%s", prefix, extension);
    const bool exists = lstat(path, &(struct stat){0}) == 0;
    free(path);
    return exists;
}

static bool has_checksum(DataContext *context, const char *prefix, DatasetFile kind,
                         uint64_t checksum) {
    char *path = dataset_file_path(prefix, kind);
    Mapping content = {0};
    const bool has = mapping_open(&content, path, &(Error){0}) &&
                     mapping_scan(content, context, path, (BlockCallback){0}) == checksum;
    mapping_close(&content);
    free(path);
    return has;
}

// Refuses to replace a file whose checksum is not in the sidecar. Call it with the dataset locked.
static bool check_replaceable(DataContext *context, const char *prefix, Error *error) {
    Sidecar sidecar;
    const bool has_sidecar = sidecar_read(&sidecar, prefix, &(Error){0});
    bool ok = true;
    for (DatasetFile kind = 0; ok && kind < FILE_KINDS; kind++) {
        ok = !(dataset_file_exists(prefix, kind) || exists_at(prefix, DATASET_EXTENSIONS[kind])) ||
             (has_sidecar && (kind == FILE_SIDECAR ||
                              has_checksum(context, prefix, kind, sidecar.checksums[kind]))) ||
             refuse_to_replace(prefix, DATASET_EXTENSIONS[kind], error);
    }
    sidecar_free(&sidecar);
    return ok;
}

// Refuses a .partial file with no lock file beside it, since Moxie did not write it. The .partial
// file is checked twice, since its writer may have finished and removed the lock in between.
static bool check_unfinished_files(const char *prefix, Error *error) {
    static const char *const NAMES[] = {".bin.partial", ".mask.partial", ".idx.partial"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        if (exists_at(prefix, NAMES[i]) && !exists_at(prefix, ".idx.lock") &&
            !exists_at(prefix, ".idx.lock.d") && exists_at(prefix, NAMES[i]))
            return refuse_to_replace(prefix, NAMES[i], error);
    }
    return true;
}

static bool check_destination(const char *out, const char *prefix, Error *error) {
    if (out[strlen(out) - 1] == '/' || path_is_folder(prefix))
        return fail_input(
            error, "%s is a folder, but a dataset needs a file name prefix, such as %s%sdata", out,
            out, out[strlen(out) - 1] == '/' ? "" : "/");
    if (path_exists(prefix)) // data.path=PREFIX would read that file
        return fail_input(error, "%s is a file; choose another prefix", prefix);
    return check_unfinished_files(prefix, error);
}

static bool list_unprepared(FileSets *sets, DataContext *context, const char *prefix,
                            Error *error) {
    if (!file_sets_find(sets, context, prefix, error))
        return false;
    const Inputs *inputs = &sets->items->inputs;
    for (size_t i = 0; i < inputs->count; i++) {
        if (inputs->items[i].kind == INPUT_PREPARED)
            return fail_input(error,
                              "data.path: %s is prepared already; data.path can list several "
                              "datasets",
                              inputs->items[i].path);
    }
    if (sets->count > 1)
        note(context->notes,
             "held-out files such as %s do not go into the dataset; to validate on them, name them "
             "in data.validation_path when training",
             sets->items[1].inputs.items->path);
    return true;
}

// Resolves symbolic links in the folder, so that the prefix can be compared with input paths.
static char *absolute_prefix(const char *out) {
    char *beside = path_beside(out, "."), *folder = path_absolute(beside);
    const char *name = last_component(out), *dot = strrchr(name, '.');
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

bool prepare_to(const char *out, DataContext *context, Prepared *prepared, Error *error) {
    *prepared = (Prepared){absolute_prefix(out)};
    FileSets sets = {0};
    ChatFormat *chat = NULL;
    DataLock lock;
    bool ok = check_destination(out, prepared->prefix, error) &&
              list_unprepared(&sets, context, prepared->prefix, error) &&
              choose_chat(context, sets.items->inputs, &chat, error) &&
              create_destination(out, prepared, error) &&
              lock_dataset(&lock, context, prepared->prefix, (LockedWork){prepared->prefix}, error);
    if (ok) {
        const Inputs inputs = sets.items->inputs;
        char *folder = path_beside(prepared->prefix, ".");
        ok = check_replaceable(context, prepared->prefix, error) &&
             write_dataset(prepared->prefix, mode_for(inputs, folder), context, inputs, chat,
                           &prepared->tokens, error);
        free(folder);
        // Waiting processes may have different inputs, so a failure is not passed on to them.
        data_lock_release(&lock, NULL);
    }
    chat_format_close(chat);
    file_sets_free(&sets);
    return ok;
}
