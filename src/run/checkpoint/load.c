// Fills any boxes of a checkpoint's tensors from the slices that it has.
#include "run/checkpoint/checkpoint.h"
#include "run/checkpoint/checksum.h"
#include "run/checkpoint/shards.h"
#include "run/checkpoint/transfer.h"

// Rows [first[0], end[0]) and columns [first[1], end[1]) of a global tensor.
typedef struct {
    int64_t first[2], end[2];
} Corners;

static Corners corners_of(Shape offset, Shape shape) {
    if (shape.rank == 1)
        return (Corners){{0, offset.sizes[0]}, {1, offset.sizes[0] + shape.sizes[0]}};
    return (Corners){{offset.sizes[0], offset.sizes[1]},
                     {offset.sizes[0] + shape.sizes[0], offset.sizes[1] + shape.sizes[1]}};
}

static Corners overlap(Corners box, const Slice *slice) {
    const int64_t sizes[2] = {slice->tensor.rows, slice->tensor.cols};
    for (int axis = 0; axis < 2; axis++) {
        box.first[axis] = max_i64(box.first[axis], slice->offset[axis]);
        box.end[axis] =
            max_i64(box.first[axis], min_i64(box.end[axis], slice->offset[axis] + sizes[axis]));
    }
    return box;
}

static int64_t elements_within(Corners box) {
    return (box.end[0] - box.first[0]) * (box.end[1] - box.first[1]);
}

// Writes what the slice wants of `values`, which are the elements of `box`.
static void place(Device *device, const Slice *slice, Corners box, const char *values) {
    const Corners shared = overlap(box, slice);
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
static bool read_stored(const SafetensorsReader *reader, const StoredTensor *stored, Corners box,
                        Device *device, const Slice *slice, uint64_t *checksum, Error *error) {
    const int64_t cols = box.end[1] - box.first[1], rows = box.end[0] - box.first[0];
    const int64_t step = min_i64(transfer_rows(cols), rows), size = dtype_size(stored->dtype);
    char *buffer = reallocate(NULL, (size_t)(step * cols), (size_t)size);
    XXH3_state_t *hash = XXH3_createState();
    REQUIRE(XXH3_64bits_reset(hash) == XXH_OK);
    bool ok = true;
    for (int64_t row = 0; ok && row < rows; row += step) {
        Corners part = box;
        part.first[0] += row;
        part.end[0] = min_i64(part.first[0] + step, box.end[0]);
        ok = safetensors_read(reader, stored, row * cols, elements_within(part), buffer, error);
        if (ok) {
            XXH3_64bits_update(hash, buffer, (size_t)(elements_within(part) * size));
            place(device, slice, part, buffer);
        }
    }
    *checksum = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    free(buffer);
    return ok;
}

typedef struct {
    Shards shards;
    Device *device;
    const SliceList *slices;
    int64_t *missing; // elements of each
} Loader;

static bool load_stored(Loader *loader, json_t *entry, size_t index, Error *error) {
    const Slice *slice = &loader->slices->items[index];
    const char *file, *expected;
    json_t *offset_json, *shape_json;
    Shape offset, shape;
    if (json_unpack(entry, "{s:s, s:o, s:o, s:s}", "file", &file, "offset", &offset_json, "shape",
                    &shape_json, "xxh3", &expected) != 0 ||
        !shape_from_json(offset_json, &offset) || !shape_from_json(shape_json, &shape) ||
        offset.rank != slice->rank || shape.rank != slice->rank)
        return fail_input(error, "the manifest's entry for %s is malformed", slice->name);
    const Corners box = corners_of(offset, shape);
    if (elements_within(overlap(box, slice)) == 0)
        return true;

    const SafetensorsReader *reader = shards_open(&loader->shards, file, error);
    StoredTensor stored;
    uint64_t checksum;
    if (!reader || !safetensors_find(reader, slice->name, &stored, error))
        return false;
    if (stored.dtype != slice->tensor.dtype || !shape_equal(stored.shape, shape))
        return fail_input(error, "%s: %s has the wrong type or shape", reader->path, slice->name);
    if (!read_stored(reader, &stored, box, loader->device, slice, &checksum, error))
        return false;
    if (strcmp(format_hash(checksum).text, expected) != 0)
        return fail_input(error, "%s: %s does not match its checksum", reader->path, slice->name);
    loader->missing[index] -= elements_within(overlap(box, slice));
    return true;
}

static bool load_listed(Loader *loader, const json_t *tensors, Error *error) {
    for (size_t i = 0; i < loader->slices->count; i++) {
        const Slice *slice = &loader->slices->items[i];
        const json_t *tensor = json_object_get(tensors, slice->name),
                     *entries = json_object_get(tensor, "slices");
        Shape shape;
        if (tensor &&
            !(shape_from_json(json_object_get(tensor, "shape"), &shape) &&
              shape_equal(shape, shape_of_rank(slice->rank, slice->shape[0], slice->shape[1]))))
            return fail_input(error, "%s has another shape", slice->name);
        for (size_t j = 0; j < json_array_size(entries); j++) {
            if (!load_stored(loader, json_array_get(entries, j), i, error))
                return false;
        }
    }
    return true;
}

static bool load_listing(Loader *loader, json_t *listing, Error *error) {
    json_t *tensors = checkpoint_read_listing(loader->shards.folder, listing, error);
    const bool ok = tensors && load_listed(loader, tensors, error);
    json_decref(tensors);
    return ok;
}

static const Slice *first_unfilled(const Loader *loader) {
    for (size_t i = 0; i < loader->slices->count; i++) {
        if (loader->missing[i])
            return &loader->slices->items[i];
    }
    return NULL;
}

bool checkpoint_load(const char *folder, const json_t *manifest, int rank, Device *device,
                     const SliceList *slices, Error *error) {
    Loader loader = {
        {.folder = string_copy(folder)}, device, slices, allocate(slices->count, sizeof(int64_t))};
    for (size_t i = 0; i < slices->count; i++)
        loader.missing[i] = tensor_elements(slices->items[i].tensor);
    const json_t *listings = json_object_get(manifest, "listings");
    const size_t shards = 1 + json_array_size(listings);
    bool ok = true;
    for (size_t turn = 0; ok && turn < shards && first_unfilled(&loader); turn++) {
        const size_t shard = ((size_t)rank + turn) % shards;
        ok = shard ? load_listing(&loader, json_array_get(listings, shard - 1), error)
                   : load_listed(&loader, json_object_get(manifest, "tensors"), error);
    }
    const Slice *unfilled = ok ? first_unfilled(&loader) : NULL;
    if (unfilled)
        ok = fail_input(error, "the stored slices do not tile %s", unfilled->name);
    shards_close(&loader.shards);
    free(loader.missing);
    return ok;
}
