#include "run/checkpoint/checkpoint.h"

#include <stdlib.h>

#include "base/bucket.h"
#include "base/json.h"
#include "run/checkpoint/checksum.h"
#include "run/checkpoint/transfer.h"

const char CHECKPOINT_MANIFEST[] = "manifest.json";
static const char FORMAT[] = "moxie-checkpoint";

enum { LARGEST_LISTING = 1 << 30 };

static void list_slice(json_t *tensors, const Slice *slice, const char *file, uint64_t checksum) {
    if (!json_object_get(tensors, slice->name))
        json_object_set_new(
            tensors, slice->name,
            json_pack("{s:s, s:o, s:[]}", "dtype", dtype_name(slice->tensor.dtype), "shape",
                      shape_to_json(shape_of_rank(slice->rank, slice->shape[0], slice->shape[1])),
                      "slices"));
    json_array_append_new(
        json_object_get(json_object_get(tensors, slice->name), "slices"),
        json_pack("{s:s, s:o, s:o, s:s}", "file", file, "offset",
                  shape_to_json(shape_of_rank(slice->rank, slice->offset[0], slice->offset[1])),
                  "shape",
                  shape_to_json(shape_of_rank(slice->rank, slice->tensor.rows, slice->tensor.cols)),
                  "xxh3", format_hash(checksum).text));
}

// In the file's own order, since a bucket takes no other.
static bool write_slices(SafetensorsWriter *writer, Device *device, const SliceList *slices,
                         uint64_t *checksums, Error *error) {
    bool ok = true;
    for (int64_t width = 8; width > 0; width /= 2) {
        for (size_t i = 0; ok && i < slices->count; i++) {
            const Tensor tensor = slices->items[i].tensor;
            ok = dtype_size(tensor.dtype) != width ||
                 transfer_to_file(writer, i, device, tensor, &checksums[i], error);
        }
    }
    return ok;
}

// A bucket may rename a file by copying it. A shard needs no rename: without a manifest it counts
// for nothing.
bool checkpoint_write_shard(const char *folder, const char *file, Device *device,
                            const SliceList *slices, json_t *tensors, Error *error) {
    SafetensorsWriter writer = {0};
    for (size_t i = 0; i < slices->count; i++) {
        const Slice *slice = &slices->items[i];
        safetensors_declare(&writer, slice->name, slice->tensor.dtype,
                            shape_of_rank(slice->rank, slice->tensor.rows, slice->tensor.cols));
    }
    char *path = string_format("%s/%s", folder, file);
    uint64_t *checksums = allocate(slices->count, sizeof *checksums);
    const bool ok =
        folder_create(folder, error) &&
        (!path_is_on_bucket(folder) || atomic_file_open_in_place(&writer.file, path, error)) &&
        safetensors_begin(&writer, path, error) &&
        write_slices(&writer, device, slices, checksums, error) &&
        safetensors_commit(&writer, error);
    for (size_t i = 0; ok && i < slices->count; i++)
        list_slice(tensors, &slices->items[i], file, checksums[i]);
    free(checksums);
    safetensors_writer_close(&writer);
    free(path);
    return ok;
}

static bool write_json(const char *folder, const char *file, const json_t *json, Error *error) {
    char *text = json_dumps(json, JSON_COMPACT), *path = string_format("%s/%s", folder, file);
    const bool ok = file_replace(path, text, error);
    free(path);
    free(text);
    return ok;
}

json_t *checkpoint_write_listing(const char *folder, const char *file, const json_t *tensors,
                                 Error *error) {
    return write_json(folder, file, tensors, error)
               ? json_pack("{s:s, s:s}", "file", file, "xxh3", json_checksum(tensors).text)
               : NULL;
}

bool checkpoint_check_present(const char *folder, const json_t *listings, Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(listings); i++) {
        char *path =
            string_format("%s/%s", folder,
                          json_string_value(json_object_get(json_array_get(listings, i), "file")));
        ok = path_appears(path) ||
             fail_run(error, "another rank wrote %s, but this one cannot see it", path);
        free(path);
    }
    return ok;
}

bool checkpoint_commit(const char *folder, json_t *tensors, json_t *listings, json_t *state,
                       Error *error) {
    const bool lists = json_array_size(listings) > 0; // which is all that version 2 adds
    json_t *manifest =
        json_pack("{s:s, s:i, s:O, s:O, s:O*}", "format", FORMAT, "version", lists ? 2 : 1, "state",
                  state, "tensors", tensors, "listings", lists ? listings : NULL);
    json_object_set_new(manifest, "xxh3", json_string(json_checksum(manifest).text));
    const bool ok = write_json(folder, CHECKPOINT_MANIFEST, manifest, error);
    json_decref(manifest);
    return ok;
}

static ManifestStatus check_manifest(json_t *manifest, const char *path, Error *error) {
    json_t *stored = json_incref(json_object_get(manifest, "xxh3"));
    json_object_del(manifest, "xxh3");
    const bool matches = json_is_string(stored) &&
                         strcmp(json_string_value(stored), json_checksum(manifest).text) == 0;
    json_decref(stored);
    if (!matches) { // every version has this same checksum
        error_set(error, ERROR_INPUT, "%s does not match its checksum", path);
        return MANIFEST_DAMAGED;
    }
    const json_int_t version = json_integer_value(json_object_get(manifest, "version"));
    if (version > CHECKPOINT_VERSION) {
        error_set(error, ERROR_INPUT, "%s has format version %lld, which needs a newer Moxie", path,
                  (long long)version);
        return MANIFEST_TOO_NEW;
    }
    return MANIFEST_GOOD;
}

ManifestStatus checkpoint_read_manifest(const char *folder, json_t **manifest, Error *error) {
    char *path = string_format("%s/%s", folder, CHECKPOINT_MANIFEST);
    *manifest = json_object_read(path, LARGEST_LISTING, error);
    const ManifestStatus status =
        *manifest ? check_manifest(*manifest, path, error) : MANIFEST_DAMAGED;
    if (status != MANIFEST_GOOD) {
        json_decref(*manifest);
        *manifest = NULL;
    }
    free(path);
    return status;
}

json_t *checkpoint_read_listing(const char *folder, json_t *listing, Error *error) {
    const char *file, *expected;
    if (json_unpack(listing, "{s:s, s:s}", "file", &file, "xxh3", &expected) != 0 ||
        strchr(file, '/')) {
        error_set(error, ERROR_INPUT, "the manifest's listings are malformed");
        return NULL;
    }
    char *path = string_format("%s/%s", folder, file);
    json_t *tensors = json_object_read(path, LARGEST_LISTING, error);
    if (tensors && strcmp(json_checksum(tensors).text, expected) != 0) {
        error_set(error, ERROR_INPUT, "%s does not match its checksum", path);
        json_decref(tensors);
        tensors = NULL;
    }
    free(path);
    return tensors;
}
