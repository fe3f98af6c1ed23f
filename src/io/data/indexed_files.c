#include "io/data/indexed_files.h"

#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "io/data/mapping.h"
#include "io/data/permissions.h"

enum { SIDECAR_VERSION = 2 };

const char *const DATASET_EXTENSIONS[FILE_KINDS] = {".bin", ".mask", ".idx", ".moxie.json"};

char *dataset_file_path(const char *prefix, DatasetFile file) {
    return string_format("%s%s", prefix, DATASET_EXTENSIONS[file]);
}

bool dataset_file_exists(const char *prefix, DatasetFile file) {
    char *path = dataset_file_path(prefix, file);
    const bool exists = path_exists_uncached(path) && !path_is_folder(path);
    free(path);
    return exists;
}

// Returns `path` without `extension`, or NULL if it does not end with that.
static char *strip_extension(const char *path, const char *extension) {
    const int size = (int)strlen(path) - (int)strlen(extension);
    return size > 0 && ends_with(path, extension) ? string_format("%.*s", size, path) : NULL;
}

static bool starts_as_index(const char *prefix) {
    char *path = dataset_file_path(prefix, FILE_IDX);
    Mapping index = {0};
    const bool starts = mapping_open(&index, path, &(Error){0}) &&
                        bytes_start_with(index.bytes, (size_t)index.size, INDEX_MAGIC);
    mapping_close(&index);
    free(path);
    return starts;
}

// An incomplete dataset counts too, so that it is refused instead of being read as text.
static bool is_dataset(const char *prefix) {
    return dataset_file_exists(prefix, FILE_SIDECAR) || starts_as_index(prefix) ||
           (dataset_file_exists(prefix, FILE_BIN) && dataset_file_exists(prefix, FILE_IDX));
}

char *dataset_file_prefix(const char *path) {
    if (!path_exists(path) && (is_dataset(path) || dataset_file_exists(path, FILE_BIN)))
        return string_copy(path);
    for (DatasetFile file = 0; file < FILE_KINDS; file++) {
        char *prefix = strip_extension(path, DATASET_EXTENSIONS[file]);
        if (prefix && is_dataset(prefix))
            return prefix;
        free(prefix);
    }
    return NULL;
}

bool dataset_file_is_temporary(const char *path) {
    char *final = strip_extension(path, PARTIAL_SUFFIX);
    bool is_temporary = ends_with(path, ".idx.lock") || (final && ends_with(final, ".lengths"));
    for (DatasetFile file = 0; final && file < FILE_KINDS; file++)
        is_temporary |= ends_with(final, DATASET_EXTENSIONS[file]);
    free(final);
    return is_temporary;
}

static bool unpack(Sidecar *sidecar, json_t *root) {
    const char *tokenizer, *fingerprint;
    json_t *chat, *checksums;
    json_int_t empty;
    if (json_unpack(root, "{s:{s:s, s:s}, s:o, s:I, s:o}", "tokenizer", "name", &tokenizer,
                    "fingerprint", &fingerprint, "chat", &chat, "empty_documents", &empty,
                    "checksums", &checksums) != 0)
        return false;
    sidecar->tokenizer = string_copy(tokenizer);
    sidecar->chat = json_is_string(chat) ? string_copy(json_string_value(chat)) : NULL;
    sidecar->empty_documents = empty;
    const char *of_chat = json_get_string(root, "chat_fingerprint");
    bool ok = text_to_hash(fingerprint, &sidecar->tokenizer_fingerprint) &&
              (!of_chat || text_to_hash(of_chat, &sidecar->chat_fingerprint));
    for (DatasetFile file = 0; ok && file < FILE_SIDECAR; file++) {
        const json_t *checksum = json_object_get(checksums, DATASET_EXTENSIONS[file] + 1);
        ok = file == FILE_MASK && !sidecar->chat
                 ? !checksum
                 : text_to_hash(json_string_value(checksum), &sidecar->checksums[file]);
    }
    return ok;
}

static bool unpack_inputs(Sidecar *sidecar, const json_t *inputs) {
    sidecar->input_count = json_array_size(inputs);
    sidecar->inputs = allocate(sidecar->input_count, sizeof *sidecar->inputs);
    for (size_t i = 0; i < sidecar->input_count; i++) {
        const json_t *documents = json_array_get(inputs, i);
        sidecar->inputs[i] = json_integer_value(documents);
        if (!json_is_integer(documents) || sidecar->inputs[i] < 0)
            return false;
    }
    return json_is_array(inputs);
}

bool sidecar_read(Sidecar *sidecar, const char *prefix, Error *error) {
    *sidecar = (Sidecar){0};
    char *path = dataset_file_path(prefix, FILE_SIDECAR);
    json_t *root = json_object_read(path, 128 << 20, error);
    const long long version = json_get_integer(root, "version");
    bool ok = root;
    if (ok && version > SIDECAR_VERSION)
        ok = fail_input(error, "%s has version %lld, which needs a newer Moxie", path, version);
    else if (ok && (version < 1 || !unpack(sidecar, root) ||
                    (version > 1 && !unpack_inputs(sidecar, json_object_get(root, "inputs")))))
        ok = fail_input(error, "%s is damaged: a field is missing, or of the wrong kind", path);
    json_decref(root);
    free(path);
    return ok;
}

bool sidecar_write(const Sidecar *sidecar, const char *prefix, mode_t mode, Error *error) {
    json_t *checksums = json_object(), *inputs = json_array();
    for (size_t i = 0; i < sidecar->input_count; i++)
        json_array_append_new(inputs, json_integer(sidecar->inputs[i]));
    for (DatasetFile file = 0; file < FILE_SIDECAR; file++) {
        if (file != FILE_MASK || sidecar->chat)
            json_object_set_new(checksums, DATASET_EXTENSIONS[file] + 1,
                                json_string(format_hash(sidecar->checksums[file]).text));
    }
    json_t *root = json_pack("{s:i, s:{s:s, s:s}, s:s?, s:I, s:o, s:o}", "version", SIDECAR_VERSION,
                             "tokenizer", "name", sidecar->tokenizer, "fingerprint",
                             format_hash(sidecar->tokenizer_fingerprint).text, "chat",
                             sidecar->chat, "empty_documents", (json_int_t)sidecar->empty_documents,
                             "checksums", checksums, "inputs", inputs);
    REQUIRE(root);
    if (sidecar->chat)
        json_object_set_new(root, "chat_fingerprint",
                            json_string(format_hash(sidecar->chat_fingerprint).text));
    char *json = json_dumps(root, JSON_INDENT(2)), *text = string_format("%s\n", json),
         *path = dataset_file_path(prefix, FILE_SIDECAR);
    const bool ok = precreate_with_mode(path, mode, error) && file_replace(path, text, error);
    free(path);
    free(text);
    free(json);
    json_decref(root);
    return ok;
}

void sidecar_free(Sidecar *sidecar) {
    free(sidecar->tokenizer);
    free(sidecar->chat);
    free(sidecar->inputs);
    *sidecar = (Sidecar){0};
}
