#include <stdio.h>

#include "base/file.h"
#include "fuzz/fuzz.h"
#include "run/checkpoint/distributed_checkpoint.h"
#include "tools/verify/evidence.h"

// An odd length is left unchanged, so that wrong lengths are tested too.
static void repair_header(const char *path) {
    int64_t size;
    char *bytes = file_read(path, INT32_MAX, &size, &(Error){0});
    json_error_t where;
    json_t *header = bytes && size > 8 && !(*bytes & 1)
                         ? json_loadb(bytes + 8, (size_t)size - 8, JSON_DISABLE_EOF_CHECK, &where)
                         : NULL;
    if (header) {
        const uint64_t length = (size_t)where.position + strspn(bytes + 8 + where.position, " ");
        FILE *file = fopen(path, "r+b");
        REQUIRE(file && fwrite(&length, sizeof length, 1, file) == 1 && fclose(file) == 0);
    }
    json_decref(header);
    free(bytes);
}

static void repair_manifest(json_t *manifest, const char *path) {
    const json_t *listings = json_object_get(manifest, "listings");
    for (size_t i = 0; i < json_array_size(listings); i++) {
        json_t *listing = json_array_get(listings, i);
        char *file = path_beside(path, last_component(text_in(listing, "file")));
        json_t *tensors = json_load_file(file, 0, NULL);
        if (tensors)
            put_text(listing, "xxh3", json_checksum(tensors).text);
        json_decref(tensors);
        free(file);
    }
    json_object_del(manifest, "xxh3");
    put_text(manifest, "xxh3", json_checksum(manifest).text);
}

static void put_digest(json_t *object, const char *key, const char *folder, const char *name) {
    char *text = card_file_read(folder, name, &(Error){0});
    if (text)
        put_text(object, key, text_digest(text).text);
    free(text);
}

static void repair_record(json_t *record, const char *path) {
    char *folder = path_beside(path, ".");
    json_t *files = json_object_get(record, "files"), *digest;
    const char *name;
    json_object_foreach (files, name, digest)
        put_digest(files, name, folder, last_component(name));
    put_digest(record, "card_recipe_sha256", ".", "recipe.yaml");
    free(folder);
}

void repair_checksums(const char *path) {
    const char *name = last_component(path);
    void (*seal)(json_t *, const char *) = strcmp(name, "manifest.json") == 0 ? repair_manifest
                                           : strcmp(name, "record.json") == 0 ? repair_record
                                                                              : NULL;
    json_t *json = seal ? json_load_file(path, 0, NULL) : NULL;
    if (json_is_object(json)) {
        seal(json, path);
        REQUIRE(json_dump_file(json, path, 0) == 0);
    }
    json_decref(json);
    if (strstr(name, ".safetensors"))
        repair_header(path);
}
