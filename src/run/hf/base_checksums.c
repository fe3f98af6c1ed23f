#include "run/hf/base_checksums.h"

#include <stdlib.h>
#include <string.h>

#include "run/checkpoint/archive_listing.h"

bool base_checksums_take(json_t *checksums, const char *folder, json_t *files,
                         atomic_llong *on_progress, Error *error) {
    SafetensorsReader reader = {0};
    bool ok = true;
    const char *name;
    json_t *file;
    json_object_foreach (files, name, file) {
        char *path = string_format("%s/%s", folder, json_string_value(file));
        if (ok && (!reader.path || strcmp(reader.path, path) != 0)) {
            safetensors_close(&reader);
            ok = safetensors_open(&reader, path, error);
        }
        free(path);
        uint64_t checksum = 0;
        ok = ok && safetensors_checksum(&reader, name, &checksum, error);
        json_object_set_new(checksums, name, json_string(format_hash(checksum).text));
        if (on_progress)
            atomic_fetch_add_explicit(on_progress, 1, memory_order_relaxed);
    }
    safetensors_close(&reader);
    return ok;
}

void base_checksums_expect(Archive *archive, json_t *checksums) {
    const char *name;
    json_t *checksum;
    json_object_foreach (checksums, name, checksum) {
        const Archived *tensor = archive_lookup(archive, name);
        if (!tensor)
            continue;
        const char *digits = json_string_value(checksum);
        tensor->pieces->checksum = digits ? strtoull(digits, NULL, 16) : 0;
        tensor->pieces->unverified = true;
    }
}
