// Lists an archive's tensors, from a model's index or a checkpoint's manifest.
#include "run/checkpoint/archive_listing.h"

#include <stdlib.h>

#include "base/json.h"
#include "engine/optim/optimizer.h"
#include "run/checkpoint/checkpoint.h"
#include "run/checkpoint/names.h"

static size_t file_number(Archive *archive, const char *name) {
    const json_t *number = json_object_get(archive->file_numbers, name);
    if (number)
        return (size_t)json_integer_value(number);
    json_object_set_new(archive->file_numbers, name, json_integer((json_int_t)archive->file_count));
    archive->files = grow(archive->files, archive->file_count, sizeof *archive->files);
    archive->files[archive->file_count] = (ArchiveFile){string_copy(name)};
    return archive->file_count++;
}

static Archived *add_piece(Archive *archive, const char *name, const char *file, Piece piece) {
    Archived *tensor = archive_lookup(archive, name);
    if (!tensor) {
        json_object_set_new(archive->tensor_numbers, name,
                            json_integer((json_int_t)archive->tensor_count));
        archive->tensors = grow(archive->tensors, archive->tensor_count, sizeof *tensor);
        tensor = &archive->tensors[archive->tensor_count++];
        *tensor = (Archived){string_copy(name)};
    }
    piece.file = file_number(archive, file);
    tensor->pieces = grow(tensor->pieces, tensor->piece_count, sizeof piece);
    tensor->pieces[tensor->piece_count++] = piece;
    return tensor;
}

static bool list_lone_file(Archive *archive, const char *file, const char *path, Error *error) {
    SafetensorsReader reader;
    const bool ok = safetensors_open(&reader, path, error);
    const char *name;
    json_t *entry;
    json_object_foreach (reader.tensors, name, entry)
        add_piece(archive, name, file, (Piece){0});
    safetensors_close(&reader);
    return ok;
}

static bool list_index(Archive *archive, const char *path, Error *error) {
    json_t *index = json_object_read(path, 128 << 20, error),
           *files = json_object_get(index, "weight_map"), *file;
    bool ok = index && (json_is_object(files) || fail_input(error, "%s has no weight_map", path));
    const char *name;
    json_object_foreach (files, name, file) {
        ok = ok &&
             (json_is_string(file) || fail_input(error, "%s names no file for %s", path, name));
        if (ok)
            add_piece(archive, name, json_string_value(file), (Piece){0});
    }
    json_decref(index);
    return ok;
}

bool archive_open_folder(Archive *archive, const char *name, const Notes *notes, Error *error) {
    *archive = (Archive){.tensor_numbers = json_object(), .file_numbers = json_object()};
    return model_folder_open(&archive->folder, name, notes, error);
}

bool archive_list(Archive *archive, const char *file, Error *error) {
    ModelFolder *folder = &archive->folder;
    char *path = NULL;
    bool ok = file ? model_folder_require(folder, file, &path, error)
                   : model_folder_find(folder, file = MODEL_FILE, &path, error) &&
                         (path || model_folder_find(folder, file = MODEL_INDEX, &path, error));
    if (ok && !path)
        ok = fail_input(error, "%s is not a folder with %s or %s, nor a run's", folder->name,
                        MODEL_FILE, MODEL_INDEX);
    ok = ok && (ends_with(file, ".json") ? list_index(archive, path, error)
                                         : list_lone_file(archive, file, path, error));
    free(path);
    return ok;
}

bool archive_open_model(Archive *archive, const char *name, const Notes *notes, Error *error) {
    return archive_open_folder(archive, name, notes, error) && archive_list(archive, NULL, error);
}

static bool is_optimizer_history(const char *name) {
    return starts_with(name, ADAM_M_PREFIX) || starts_with(name, ADAM_V_PREFIX) ||
           starts_with(name, MOMENTUM_PREFIX);
}

static bool list_slice(Archive *archive, const char *name, json_t *entry, json_t *slice) {
    const char *type, *file, *checksum;
    json_t *whole_json, *offset_json, *shape_json;
    Dtype dtype;
    Shape whole, offset, shape;
    if (json_unpack(entry, "{s:s, s:o}", "dtype", &type, "shape", &whole_json) != 0 ||
        json_unpack(slice, "{s:s, s:o, s:o, s:s}", "file", &file, "offset", &offset_json, "shape",
                    &shape_json, "xxh3", &checksum) != 0 ||
        !dtype_from_name(type, &dtype) || !shape_from_json(whole_json, &whole) ||
        !shape_from_json(offset_json, &offset) || !shape_from_json(shape_json, &shape) ||
        whole.rank < 1 || whole.rank > 2 || offset.rank != whole.rank || shape.rank != whole.rank)
        return false;
    Piece piece = {
        .box = box_of_shape(shape), .checksum = strtoull(checksum, NULL, 16), .unverified = true};
    piece.box.rows.first = whole.rank == 2 ? offset.sizes[0] : 0;
    piece.box.cols.first = offset.sizes[whole.rank - 1];
    Archived *tensor = add_piece(archive, name, file, piece);
    tensor->dtype = dtype;
    tensor->shape = whole;
    return true;
}

static bool list_shard(Archive *archive, json_t *tensors, Error *error) {
    const char *name;
    json_t *entry;
    json_object_foreach (tensors, name, entry) {
        const json_t *slices = is_optimizer_history(name) ? NULL : json_object_get(entry, "slices");
        for (size_t i = 0; i < json_array_size(slices); i++) {
            if (!list_slice(archive, name, entry, json_array_get(slices, i)))
                return fail_input(error, "the manifest's entry for %s is malformed", name);
        }
    }
    return true;
}

static bool check_tiled(const Archived *tensor, Error *error) {
    int64_t elements = 0;
    for (size_t i = 0; i < tensor->piece_count; i++)
        elements += box_elements(tensor->pieces[i].box);
    return elements == shape_elements(tensor->shape) ||
           fail_input(error, "the stored slices do not tile %s", tensor->name);
}

bool archive_open_checkpoint(Archive *archive, const char *folder, const json_t *manifest,
                             Error *error) {
    *archive = (Archive){
        .tensor_numbers = json_object(), .file_numbers = json_object(), .is_checkpoint = true};
    const json_t *listings = json_object_get(manifest, "listings");
    bool ok = model_folder_open(&archive->folder, folder, NULL, error) &&
              list_shard(archive, json_object_get(manifest, "tensors"), error);
    for (size_t i = 0; ok && i < json_array_size(listings); i++) {
        json_t *tensors = checkpoint_read_listing(folder, json_array_get(listings, i), error);
        ok = tensors && list_shard(archive, tensors, error);
        json_decref(tensors);
    }
    for (size_t i = 0; ok && i < archive->tensor_count; i++)
        ok = check_tiled(&archive->tensors[i], error);
    archive->damaged = !ok;
    return ok;
}
