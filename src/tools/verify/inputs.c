#include "tools/verify/inputs.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/sha.h"
#include "config/stored_run.h"
#include "io/chat/chat.h"
#include "io/data/indexed_files.h"
#include "io/data/inputs.h"
#include "run/checkpoint/archive.h"
#include "tools/verify/portable.h"

enum { MAX_DEPTH = 8, FINGERPRINT_DIGITS = 16 };

const char *role_name(InputRole role) {
    return (const char *[]){"weights", "tokenizer", "text", "chats", "template", "reference"}[role];
}

const char *role_option(InputRole role) {
    return (const char *[]){"model.weights=", "data.tokenizer=", "data.path=",
                            "--chats",        "data.chat=",      "--reference"}[role];
}

// A file of up to 64 MiB is hashed whole, and for a larger file only samples are hashed.
static bool fingerprint_of(const char *path, ShortText *fingerprint) {
    Error unused; // the command that later reads the file reports any error
    int64_t size;
    char *bytes = file_read(path, 64 << 20, &size, &unused);
    if (!bytes)
        return file_fingerprint(path, fingerprint, &unused);
    *fingerprint = format_hash(XXH3_64bits(bytes, (size_t)size));
    free(bytes);
    return true;
}

// Returns the number of files hashed.
// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH
static int add_files(Sha *hash, const char *path, int depth) {
    ShortText fingerprint;
    StringList names = {0};
    if (!path_is_folder(path)) {
        if (!fingerprint_of(path, &fingerprint))
            return 0;
        sha_add(hash, fingerprint.text, strlen(fingerprint.text));
        return 1;
    }
    int count = 0;
    const bool listed = depth < MAX_DEPTH && folder_list(path, &names, &(Error){0});
    for (size_t i = 0; listed && i < names.count; i++) {
        char *inner = string_format("%s/%s", path, names.items[i]);
        count += add_files(hash, inner, depth + 1);
        free(inner);
    }
    string_list_free(&names);
    return count;
}

// `path` may also be a glob pattern, or the prefix of a Megatron dataset's .bin and .idx files.
static bool add_contents(Sha *hash, const char *path) {
    if (path_exists(path))
        return add_files(hash, path, 0);
    // This pattern matches both PATH.bin and PATH.idx.
    char *dataset = string_format("%s.[bi][id][nx]", path);
    glob_t found = {0};
    int count = 0;
    if (glob(dataset, 0, NULL, &found) != 0) {
        globfree(&found);
        found = (glob_t){0};
        glob(path, 0, NULL, &found);
    }
    for (size_t i = 0; i < found.gl_pathc; i++)
        count += add_files(hash, found.gl_pathv[i], 0);
    globfree(&found);
    free(dataset);
    return count;
}

// Records a symbolic link to create in the work folder. It points at the input's folder, since
// reading a file may need the files beside it. Returns the input's path through that link.
static char *add_link(CardInputs *inputs, InputRole role, size_t index, const char *path) {
    char *folder = string_copy(path),
         *link = index ? string_format("given-%s-%zu", role_name(role), index + 1)
                       : string_format("given-%s", role_name(role));
    while (*folder && !path_is_folder(folder))
        *strrchr(folder, '/') = '\0';
    char *name = string_format("%s%s", link, path + strlen(folder));
    put_text(inputs->links, link, *folder ? folder : "/");
    put_text(inputs->names, path, name);
    free(link);
    free(folder);
    return name;
}

static bool add_input(CardInputs *inputs, InputRole role, char *const *paths, size_t count,
                      Error *error) {
    if (!count || !*paths)
        return true;
    json_t *input = inputs->given[role] = json_pack("{s:[]}", "names"),
           *names = json_object_get(input, "names");
    if (**paths != '/') { // a model on the hub, or the byte tokenizer
        append_text(names, "%s", *paths);
        return true;
    }
    Sha hash = sha256_begin();
    for (size_t i = 0; i < count; i++) {
        if (!is_one_line(paths[i]))
            return fail_input(error, "%s: a card cannot name %s, which is not one line of UTF-8",
                              role_option(role), paths[i]);
        if (!add_contents(&hash, paths[i]))
            return fail_input(error, "%s: there is nothing to read at %s", role_option(role),
                              paths[i]);
        char *name = add_link(inputs, role, i, paths[i]);
        append_text(names, "%s", name);
        free(name);
    }
    json_object_set_new(input, "fingerprint",
                        json_stringn(sha_digest(hash).text, FINGERPRINT_DIGITS));
    return true;
}

// Resolves an option's path in the same way as data.path, and adds it as an input.
static bool add_file(CardInputs *inputs, InputRole role, const char *path, Error *error) {
    if (!path)
        return true;
    Recipe holder = {0};
    Entries entries = {0};
    entries_add_value(&entries, role_option(role), path, SOURCE_COMMAND_LINE, "command line");
    const bool ok =
        setting_assign(setting_find(SETTINGS, "data.path"), &holder, entries.items, error) &&
        add_input(inputs, role, holder.data.path.items, holder.data.path.count, error);
    string_list_free(&holder.data.path);
    entries_free(&entries);
    return ok;
}

// data.chat is an input only if it names a file, and not one of Moxie's or the model's templates.
static bool add_chat_template(CardInputs *inputs, const char *chat, Error *error) {
    if (!chat || chat_name_is_shipped(chat) || !path_is_file(chat))
        return true;
    char *path = path_absolute(chat);
    const bool ok = add_input(inputs, IN_TEMPLATE, &path, 1, error);
    free(path);
    return ok;
}

static bool has_conversations(const DataSettings *data) {
    const Recipe recipe = {.out = (char[]){NO_RUN}, .data = *data};
    DataContext data_context = {.recipe = &recipe};
    Inputs files = {0};
    const bool found = data->path.count &&
                       inputs_add(&files, &data_context, *data->path.items, NULL, &(Error){0}) &&
                       files.count &&
                       (files.items->kind == INPUT_CONVERSATIONS ||
                        (files.items->kind == INPUT_PREPARED &&
                         dataset_file_exists(files.items->path, FILE_MASK)));
    inputs_free(&files);
    return found;
}

bool card_inputs_find(CardInputs *inputs, const Recipe *recipe, const char *chats,
                      const char *reference, Error *error) {
    const DataSettings *data = &recipe->data;
    *inputs = (CardInputs){.links = json_object(), .names = json_object()};
    if (data->cache && !folder_create(data->cache, error))
        return false;
    if (data->cache)
        put_text(inputs->links, "cache", data->cache);
    const InputRole of_data = has_conversations(data) ? IN_CHATS : IN_TEXT;
    if (of_data == IN_CHATS && chats)
        return fail_input(
            error, "data.path has conversations already; use plain text, or leave out --chats");
    return add_input(inputs, IN_WEIGHTS, &recipe->model_weights, 1, error) &&
           add_input(inputs, IN_TOKENIZER, &data->tokenizer, 1, error) &&
           add_input(inputs, of_data, data->path.items, data->path.count, error) &&
           add_file(inputs, IN_CHATS, chats, error) &&
           add_chat_template(inputs, data->chat, error) &&
           add_file(inputs, IN_REFERENCE, reference, error);
}

void card_inputs_free(CardInputs *inputs) {
    for (InputRole role = 0; role < IN_ROLES; role++)
        json_decref(inputs->given[role]);
    json_decref(inputs->links);
    json_decref(inputs->names);
    *inputs = (CardInputs){0};
}

json_t *card_inputs_describe(const CardInputs *inputs) {
    json_t *described = json_object();
    for (InputRole role = 0; role < IN_REFERENCE; role++) {
        if (inputs->given[role])
            json_object_set(described, role_name(role), inputs->given[role]);
    }
    return described;
}

bool card_inputs_are_same(const json_t *a, const json_t *b) {
    const char *key = json_object_get(a, "fingerprint") ? "fingerprint" : "names";
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

bool card_inputs_match(CardInputs *inputs, const Card *card, Error *error) {
    for (InputRole role = 0; role < IN_REFERENCE; role++) {
        json_t *stored = card_input(card, role_name(role)), **given = &inputs->given[role];
        if (*given && !card_inputs_are_same(*given, stored))
            return fail_input(
                error, "%s differs from the input that the card was made with; make a new card",
                role_option(role));
        if (!*given && stored && !json_object_get(stored, "fingerprint"))
            *given = json_incref(stored);
    }
    return true;
}
