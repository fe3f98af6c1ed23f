#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "checkpoint/shards.h"
#include "checkpoint/transfer.h"

const char CHECKPOINT_MANIFEST[] = "manifest.json";
static const char FORMAT[] = "moxie-checkpoint";

static ShortText hexadecimal(uint64_t checksum) {
    ShortText out;
    snprintf(out.text, sizeof out.text, "%016llx", (unsigned long long)checksum);
    return out;
}

// Of the manifest's content without its checksum, however the file is spaced.
static ShortText manifest_checksum(const json_t *manifest) {
    char *text = json_dumps(manifest, JSON_COMPACT | JSON_SORT_KEYS);
    const uint64_t checksum = XXH3_64bits(text, strlen(text));
    free(text);
    return hexadecimal(checksum);
}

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
                  "xxh3", hexadecimal(checksum).text));
}

bool checkpoint_write_shard(const char *folder, const char *file, Device *device,
                            const SliceList *slices, json_t *tensors, Error *error) {
    SafetensorsWriter writer = {0};
    for (size_t i = 0; i < slices->count; i++) {
        const Slice *slice = &slices->items[i];
        safetensors_declare(&writer, slice->name, slice->tensor.dtype,
                            shape_of_rank(slice->rank, slice->tensor.rows, slice->tensor.cols));
    }
    char *path = string_format("%s/%s", folder, file);
    bool ok = folder_create(folder, error) && safetensors_begin(&writer, path, error);
    for (size_t i = 0; ok && i < slices->count; i++) {
        uint64_t checksum;
        ok = transfer_to_file(&writer, i, device, slices->items[i].tensor, &checksum, error);
        list_slice(tensors, &slices->items[i], file, checksum);
    }
    ok = ok && safetensors_commit(&writer, error);
    safetensors_writer_close(&writer);
    free(path);
    return ok;
}

void checkpoint_merge(json_t *tensors, json_t *more) {
    const char *name;
    json_t *entry;
    json_object_foreach (more, name, entry) {
        json_t *known = json_object_get(tensors, name);
        if (known)
            json_array_extend(json_object_get(known, "slices"), json_object_get(entry, "slices"));
        else
            json_object_set(tensors, name, entry);
    }
}

bool checkpoint_commit(const char *folder, json_t *tensors, json_t *state, Error *error) {
    json_t *manifest = json_pack("{s:s, s:i, s:O, s:O}", "format", FORMAT, "version",
                                 CHECKPOINT_VERSION, "state", state, "tensors", tensors);
    json_object_set_new(manifest, "xxh3", json_string(manifest_checksum(manifest).text));
    char *text = json_dumps(manifest, JSON_COMPACT),
         *path = string_format("%s/%s", folder, CHECKPOINT_MANIFEST);
    const bool ok = file_replace(path, text, error);
    free(path);
    free(text);
    json_decref(manifest);
    return ok;
}

static ManifestStatus check_manifest(json_t *manifest, const char *path, Error *error) {
    json_t *stored = json_incref(json_object_get(manifest, "xxh3"));
    json_object_del(manifest, "xxh3");
    const bool matches = json_is_string(stored) &&
                         strcmp(json_string_value(stored), manifest_checksum(manifest).text) == 0;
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
    *manifest = json_object_read(path, (int64_t)4 << 30, error);
    const ManifestStatus status =
        *manifest ? check_manifest(*manifest, path, error) : MANIFEST_DAMAGED;
    if (status != MANIFEST_GOOD) {
        json_decref(*manifest);
        *manifest = NULL;
    }
    free(path);
    return status;
}

// Rows [first[0], end[0]) and columns [first[1], end[1]) of a global tensor.
typedef struct {
    int64_t first[2], end[2];
} Box;

static Box box_of(Shape offset, Shape shape) {
    if (shape.rank == 1)
        return (Box){{0, offset.sizes[0]}, {1, offset.sizes[0] + shape.sizes[0]}};
    return (Box){{offset.sizes[0], offset.sizes[1]},
                 {offset.sizes[0] + shape.sizes[0], offset.sizes[1] + shape.sizes[1]}};
}

static Box overlap(Box box, const Slice *slice) {
    const int64_t sizes[2] = {slice->tensor.rows, slice->tensor.cols};
    for (int axis = 0; axis < 2; axis++) {
        box.first[axis] = max_i64(box.first[axis], slice->offset[axis]);
        box.end[axis] =
            max_i64(box.first[axis], min_i64(box.end[axis], slice->offset[axis] + sizes[axis]));
    }
    return box;
}

static int64_t box_elements(Box box) {
    return (box.end[0] - box.first[0]) * (box.end[1] - box.first[1]);
}

// Writes what the slice wants of `values`, which are the elements of `box`.
static void place(Device *device, const Slice *slice, Box box, const char *values) {
    const Box shared = overlap(box, slice);
    const int64_t cols = shared.end[1] - shared.first[1], stride = box.end[1] - box.first[1];
    const int64_t rows = shared.end[0] - shared.first[0];
    const int64_t step = cols == stride && cols == slice->tensor.stride ? rows : 1;
    const Tensor columns = tensor_cols(slice->tensor, shared.first[1] - slice->offset[1], cols);
    for (int64_t row = shared.first[0]; row < shared.end[0]; row += step) {
        const int64_t element = (row - box.first[0]) * stride + shared.first[1] - box.first[1];
        device_write(device, tensor_rows(columns, row - slice->offset[0], step),
                     values + element * dtype_size(columns.dtype));
    }
}

// Reads all of a stored slice, since only the whole has a checksum.
static bool read_stored(const SafetensorsReader *reader, const StoredTensor *stored, Box box,
                        Device *device, const Slice *slice, uint64_t *checksum, Error *error) {
    const int64_t cols = box.end[1] - box.first[1], rows = box.end[0] - box.first[0];
    const int64_t step = min_i64(transfer_rows(cols), rows), size = dtype_size(stored->dtype);
    char *buffer = reallocate(NULL, (size_t)(step * cols), (size_t)size);
    XXH3_state_t *hash = XXH3_createState();
    REQUIRE(XXH3_64bits_reset(hash) == XXH_OK);
    bool ok = true;
    for (int64_t row = 0; ok && row < rows; row += step) {
        Box part = box;
        part.first[0] += row;
        part.end[0] = min_i64(part.first[0] + step, box.end[0]);
        ok = safetensors_read(reader, stored, row * cols, box_elements(part), buffer, error);
        if (ok) {
            XXH3_64bits_update(hash, buffer, (size_t)(box_elements(part) * size));
            place(device, slice, part, buffer);
        }
    }
    *checksum = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    free(buffer);
    return ok;
}

// A stored slice that has some of a wanted one.
typedef struct {
    const Slice *slice;
    const char *file, *checksum;
    Shape shape;
    Box box;
} Origin;

typedef struct {
    Origin *items;
    size_t count;
} Origins;

static bool find_origins(Origins *origins, const json_t *tensor, const Slice *slice, Error *error) {
    Shape shape;
    if (!shape_from_json(json_object_get(tensor, "shape"), &shape) ||
        !shape_equal(shape, shape_of_rank(slice->rank, slice->shape[0], slice->shape[1])))
        return fail_input(error, "%s is missing, or has another shape", slice->name);
    int64_t covered = 0;
    size_t i;
    json_t *entry, *offset_json, *shape_json;
    json_array_foreach (json_object_get(tensor, "slices"), i, entry) {
        Origin origin = {slice};
        Shape offset;
        if (json_unpack(entry, "{s:s, s:o, s:o, s:s}", "file", &origin.file, "offset", &offset_json,
                        "shape", &shape_json, "xxh3", &origin.checksum) != 0 ||
            !shape_from_json(offset_json, &offset) || !shape_from_json(shape_json, &origin.shape) ||
            offset.rank != slice->rank || origin.shape.rank != slice->rank)
            return fail_input(error, "the manifest's entry for %s is malformed", slice->name);
        origin.box = box_of(offset, origin.shape);
        if (box_elements(overlap(origin.box, slice)) == 0)
            continue;
        covered += box_elements(overlap(origin.box, slice));
        origins->items = reallocate(origins->items, origins->count + 1, sizeof origin);
        origins->items[origins->count++] = origin;
    }
    return covered == tensor_elements(slice->tensor) ||
           fail_input(error, "the stored slices do not tile %s", slice->name);
}

static int file_by_file(const void *a, const void *b) {
    const Origin *one = a, *other = b;
    const int order = strcmp(one->file, other->file);
    return order ? order : (one->slice > other->slice) - (one->slice < other->slice);
}

static bool load_origin(Shards *shards, const Origin *origin, Device *device, Error *error) {
    const Slice *slice = origin->slice;
    const SafetensorsReader *reader = shards_open(shards, origin->file, error);
    StoredTensor stored;
    uint64_t checksum;
    if (!reader || !safetensors_find(reader, slice->name, &stored, error))
        return false;
    if (stored.dtype != slice->tensor.dtype || !shape_equal(stored.shape, origin->shape))
        return fail_input(error, "%s: %s has the wrong type or shape", reader->path, slice->name);
    return read_stored(reader, &stored, origin->box, device, slice, &checksum, error) &&
           (strcmp(hexadecimal(checksum).text, origin->checksum) == 0 ||
            fail_input(error, "%s: %s does not match its checksum", reader->path, slice->name));
}

bool checkpoint_load(const char *folder, const json_t *manifest, Device *device,
                     const SliceList *slices, Error *error) {
    const json_t *tensors = json_object_get(manifest, "tensors");
    Origins origins = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < slices->count; i++)
        ok = find_origins(&origins, json_object_get(tensors, slices->items[i].name),
                          &slices->items[i], error);
    if (origins.count)
        qsort(origins.items, origins.count, sizeof(Origin), file_by_file);
    Shards shards = {.folder = string_copy(folder)};
    for (size_t i = 0; ok && i < origins.count; i++)
        ok = load_origin(&shards, &origins.items[i], device, error);
    shards_close(&shards);
    free(origins.items);
    return ok;
}
