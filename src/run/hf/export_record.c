#include "run/hf/export_record.h"

#include <stdlib.h>

#include "base/json.h"
#include "run/checkpoint/archive.h"

const char EXPORT_RECORD[] = "moxie-export.json";
static const char FORMAT[] = "moxie-export";
enum { EXPORT_RECORD_VERSION = 1 };

bool export_record_write(const Staging *staging, Error *error) {
    StringList files;
    json_t *fingerprints = json_object();
    bool ok = folder_list(staging->draft, &files, error);
    for (size_t i = 0; ok && i < files.count; i++) {
        char *path = staging_path(staging, files.items[i]);
        ShortText fingerprint = {""};
        ok = file_fingerprint(path, &fingerprint, error);
        json_object_set_new(fingerprints, files.items[i], json_string(fingerprint.text));
        free(path);
    }
    json_t *record = json_pack("{s:s, s:i, s:o}", "format", FORMAT, "version",
                               EXPORT_RECORD_VERSION, "fingerprints", fingerprints);
    ok = ok && staging_write_json(staging, EXPORT_RECORD, record, error);
    json_decref(record);
    string_list_free(&files);
    return ok;
}

// Returns NULL if the folder has no record that this version of Moxie can read.
static json_t *read_record(const char *folder) {
    json_t *record = json_object_read_in(folder, EXPORT_RECORD, 16 << 20, &(Error){0});
    const char *format = json_get_string(record, "format");
    if (format && strcmp(format, FORMAT) == 0 &&
        json_get_integer(record, "version") == EXPORT_RECORD_VERSION)
        return record;
    json_decref(record);
    return NULL;
}

static bool is_recorded(const json_t *record, const char *folder, const char *file) {
    const char *expected = json_get_string(json_object_get(record, "fingerprints"), file);
    char *path = string_format("%s/%s", folder, file);
    ShortText found;
    const bool same = expected && file_fingerprint(path, &found, &(Error){0}) &&
                      strcmp(found.text, expected) == 0;
    free(path);
    return same || (record && strcmp(file, EXPORT_RECORD) == 0);
}

bool export_record_check(const Staging *staging, bool (*is_stale)(const char *file),
                         StringList *obsolete, Error *error) {
    StringList files, foreign = {0};
    json_t *record = read_record(staging->folder);
    bool ok = folder_list(staging->folder, &files, error);
    string_list_free(obsolete);
    for (size_t i = 0; ok && i < files.count; i++) {
        const char *file = files.items[i];
        const bool is_replaced = is_stale(file) || folder_has(staging->draft, file);
        if (is_replaced != is_recorded(record, staging->folder, file))
            string_list_add(is_replaced ? &foreign : obsolete, file);
    }
    if (foreign.count) {
        char *names = string_list_join(&foreign, ", ");
        ok = fail_input(error,
                        "%s has files that no export wrote, or that have changed since; choose "
                        "another folder, or remove them: %s",
                        staging->folder, names);
        free(names);
    }
    string_list_free(&foreign);
    string_list_free(&files);
    json_decref(record);
    return ok;
}
