#include "run/checkpoint/archive.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/json.h"

const char MODEL_FILE[] = "model.safetensors", MODEL_INDEX[] = "model.safetensors.index.json",
           MODEL_CONFIG[] = "config.json";

enum { CHUNK_ELEMENTS = 1 << 18 };

int64_t region_chunk_rows(Region region) {
    return max_i64(1, min_i64(region.rows.count, CHUNK_ELEMENTS / max_i64(region.cols.count, 1)));
}

Region region_chunk(Region region, int64_t row, int64_t rows) {
    return (Region){range_overlap((Range){row, rows}, region.rows), region.cols};
}

Archive archive_create(const char *folder) {
    return (Archive){.folder = {string_copy(folder), string_copy(folder)},
                     .tensor_numbers = json_object(),
                     .file_numbers = json_object(),
                     .is_local = true};
}

static void close_file(Archive *archive) {
    if (archive->open_file)
        close(archive->fd);
    archive->open_file = NULL;
}

void archive_close(Archive *archive) {
    close_file(archive);
    for (size_t i = 0; i < archive->tensor_count; i++) {
        free(archive->tensors[i].name);
        free(archive->tensors[i].slices);
    }
    for (size_t i = 0; i < archive->file_count; i++) {
        free(archive->files[i].name);
        free(archive->files[i].path);
    }
    free(archive->tensors);
    free(archive->files);
    json_decref(archive->tensor_numbers);
    json_decref(archive->file_numbers);
    model_folder_close(&archive->folder);
    *archive = (Archive){0};
}

ArchiveTensor *archive_lookup(const Archive *archive, const char *name) {
    const json_t *number = json_object_get(archive->tensor_numbers, name);
    return number ? &archive->tensors[json_integer_value(number)] : NULL;
}

static size_t file_number(Archive *archive, const char *name) {
    const json_t *number = json_object_get(archive->file_numbers, name);
    if (number)
        return (size_t)json_integer_value(number);
    json_put_integer(archive->file_numbers, name, (int64_t)archive->file_count);
    archive->files = grow(archive->files, archive->file_count, sizeof *archive->files);
    archive->files[archive->file_count] = (ArchiveFile){string_copy(name)};
    return archive->file_count++;
}

ArchiveTensor *archive_add(Archive *archive, const char *name, const char *file,
                           StoredSlice slice) {
    ArchiveTensor *tensor = archive_lookup(archive, name);
    if (!tensor) {
        json_put_integer(archive->tensor_numbers, name, (int64_t)archive->tensor_count);
        archive->tensors = grow(archive->tensors, archive->tensor_count, sizeof *tensor);
        tensor = &archive->tensors[archive->tensor_count++];
        *tensor = (ArchiveTensor){string_copy(name)};
    }
    slice.file = file_number(archive, file);
    tensor->slices = grow(tensor->slices, tensor->slice_count, sizeof slice);
    tensor->slices[tensor->slice_count++] = slice;
    return tensor;
}

static bool list_single_file(Archive *archive, const char *file, const char *path, Error *error) {
    SafetensorsReader reader;
    const bool ok = safetensors_open(&reader, path, error);
    const char *name;
    json_t *entry;
    json_object_foreach (reader.tensors, name, entry)
        archive_add(archive, name, file, (StoredSlice){0});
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
            archive_add(archive, name, json_string_value(file), (StoredSlice){0});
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
        ok = fail_input(error, "%s is not a folder with %s or %s, nor a run folder", folder->name,
                        MODEL_FILE, MODEL_INDEX);
    ok = ok && (ends_with(file, ".json") ? list_index(archive, path, error)
                                         : list_single_file(archive, file, path, error));
    free(path);
    return ok;
}

bool archive_open_model(Archive *archive, const char *name, const Notes *notes, Error *error) {
    return archive_open_folder(archive, name, notes, error) && archive_list(archive, NULL, error);
}

void archive_expect_checksums(Archive *archive, json_t *checksums) {
    for (ArchiveTensor *t = archive->tensors; t < archive->tensors + archive->tensor_count; t++) {
        const json_t *checksum = json_object_get(checksums, t->name);
        t->slices->checksum =
            json_is_string(checksum) ? strtoull(json_string_value(checksum), NULL, 16) : 0;
        t->slices->unverified = checksum;
    }
}

static int compare_files(const void *file, const void *slice) {
    const size_t a = *(const size_t *)file, b = ((const StoredSlice *)slice)->file;
    return (a > b) - (a < b);
}

static bool read_header_entry(const Archive *archive, const SafetensorsReader *reader,
                              ArchiveTensor *tensor, StoredSlice *slice, Error *error) {
    StoredTensor stored;
    if (!safetensors_find(reader, tensor->name, &stored, error))
        return false;
    const Region region = region_of_shape(stored.shape);
    if (!archive->is_checkpoint) {
        tensor->dtype = stored.dtype;
        tensor->shape = stored.shape;
        slice->region = region;
    } else if (stored.dtype != tensor->dtype || stored.shape.rank != tensor->shape.rank ||
               region.rows.count != slice->region.rows.count ||
               region.cols.count != slice->region.cols.count) {
        return fail_input(error, "%s: %s has the wrong type or shape", reader->path, tensor->name);
    }
    slice->start = stored.start;
    return true;
}

// Records where every slice in the file starts, so that the header is parsed only once. A bad
// header entry is reported later, and only if its tensor is requested.
static void read_all_header_entries(const Archive *archive, const SafetensorsReader *reader,
                                    size_t file) {
    Error unused;
    const char *name;
    json_t *entry;
    json_object_foreach (reader->tensors, name, entry) {
        ArchiveTensor *tensor = archive_lookup(archive, name);
        StoredSlice *slice = tensor ? bsearch(&file, tensor->slices, tensor->slice_count,
                                              sizeof *slice, compare_files)
                                    : NULL;
        if (slice)
            read_header_entry(archive, reader, tensor, slice, &unused);
    }
}

bool file_fingerprint(const char *path, ShortText *fingerprint, Error *error) {
    enum { SAMPLES = 128, SAMPLE_BYTES = 1024 };
    int64_t size = 0;
    const int fd = file_open_input(path, &size, error);
    uint64_t hash = (uint64_t)size;
    bool ok = fd >= 0;
    for (int64_t i = 0; ok && i < SAMPLES; i++) {
        char bytes[SAMPLE_BYTES];
        const Range part = split_range(size, SAMPLES, i);
        const int64_t count = min_i64(part.count, SAMPLE_BYTES);
        ok = file_read_at(fd, path, range_end(part) - count, bytes, count, error);
        hash = ok ? XXH3_64bits_withSeed(bytes, (size_t)count, hash) : 0;
    }
    if (fd >= 0)
        close(fd);
    *fingerprint = format_hash(hash);
    return ok;
}

// A run's base/ folder holds its frozen weights. In version 1 of that folder's format, the files
// may be hard links to the original model's files, so they change if that model is overwritten.
static bool check_fingerprint(const Archive *archive, const ArchiveFile *file, Error *error) {
    const char *expected = json_get_string(archive->fingerprints, file->name);
    ShortText found;
    return !expected || (file_fingerprint(file->path, &found, error) &&
                         (strcmp(found.text, expected) == 0 ||
                          fail_input(error,
                                     "%s has changed since the run began; if it is a link to a "
                                     "file of model.weights, restore that file",
                                     file->path)));
}

// A local file is opened without first testing that it exists, because such a test cannot tell a
// missing file from an outage of a mounted bucket.
static bool find_path(Archive *archive, ArchiveFile *file, Error *error) {
    if (!archive->is_local || !is_file_name(file->name))
        return model_folder_require(&archive->folder, file->name, &file->path, error);
    file->path = string_format("%s/%s", archive->folder.path, file->name);
    return true;
}

// Finds the slice's offset in its file. The first call for a file downloads the file if necessary,
// and parses its header.
static bool locate_slice(Archive *archive, ArchiveTensor *tensor, StoredSlice *slice,
                         Error *error) {
    if (slice->start)
        return true;
    ArchiveFile *file = &archive->files[slice->file];
    if (!file->path && !find_path(archive, file, error))
        return fail_with_context(error, "cannot read %s", tensor->name);
    SafetensorsReader reader = {0};
    const bool ok = check_fingerprint(archive, file, error) &&
                    safetensors_open(&reader, file->path, error) &&
                    read_header_entry(archive, &reader, tensor, slice, error);
    if (ok)
        read_all_header_entries(archive, &reader, slice->file);
    safetensors_close(&reader);
    return ok;
}

ArchiveTensor *archive_find(Archive *archive, const char *name, Error *error) {
    ArchiveTensor *tensor = archive_lookup(archive, name);
    if (!tensor)
        error_set(error, ERROR_INPUT, "%s has no tensor %s", archive->folder.name, name);
    return tensor &&
                   (archive->is_checkpoint || locate_slice(archive, tensor, tensor->slices, error))
               ? tensor
               : NULL;
}

const char *archive_path(const Archive *archive, const ArchiveTensor *tensor) {
    const char *path = archive->files[tensor->slices->file].path;
    return path ? path : archive->folder.name;
}

static bool read_bytes(Archive *archive, const StoredSlice *slice, int64_t offset, void *out,
                       int64_t size, Error *error) {
    const ArchiveFile *file = &archive->files[slice->file];
    if (archive->open_file != file) {
        close_file(archive);
        archive->fd = file_open_input(file->path, &(int64_t){0}, error);
        if (archive->fd < 0)
            return false;
        archive->open_file = file;
    }
    if (archive->progress_counter)
        atomic_fetch_add_explicit(archive->progress_counter, 1, memory_order_relaxed);
    return file_read_at(archive->fd, file->path, slice->start + offset, out, size, error);
}

bool archive_scan(Archive *archive, ArchiveTensor *tensor, StoredSlice *slice,
                  ChunkConsumer consume, void *context, Error *error) {
    bool ok = locate_slice(archive, tensor, slice, error);
    const Region region = slice->region;
    const int64_t step = region_chunk_rows(region), size = dtype_size(tensor->dtype);
    char *buffer = ok ? reallocate(NULL, (size_t)(step * region.cols.count), (size_t)size) : NULL;
    XXH3_state_t *hash = XXH3_createState();
    REQUIRE(XXH3_64bits_reset(hash) == XXH_OK);
    for (int64_t row = region.rows.first; ok && region.cols.count && row < range_end(region.rows);
         row += step) {
        const Region chunk = region_chunk(region, row, step);
        const int64_t bytes = region_elements(chunk) * size;
        ok = read_bytes(archive, slice, region_index(region, row, region.cols.first) * size, buffer,
                        bytes, error);
        if (ok)
            XXH3_64bits_update(hash, buffer, (size_t)bytes);
        if (ok && consume)
            consume(context, chunk, buffer);
    }
    const uint64_t checksum = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    free(buffer);
    if (ok && slice->unverified && checksum != slice->checksum)
        ok = fail_input(error, "%s: %s does not match its checksum",
                        archive->files[slice->file].path, tensor->name);
    if (ok) {
        slice->checksum = checksum;
        slice->unverified = false;
    }
    archive->damaged |= !ok;
    return ok;
}

bool archive_verify(Archive *archive, ArchiveTensor *tensor, Region region, Error *error) {
    for (StoredSlice *slice = tensor->slices; slice < tensor->slices + tensor->slice_count;
         slice++) {
        if (slice->unverified && region_elements(region_overlap(region, slice->region)) &&
            !archive_scan(archive, tensor, slice, NULL, NULL, error))
            return false;
    }
    return true;
}

bool archive_read(Archive *archive, ArchiveTensor *tensor, Region region, void *out, Error *error) {
    REQUIRE(region_elements(region_overlap(region, region_of_shape(tensor->shape))) ==
            region_elements(region));
    const int64_t size = dtype_size(tensor->dtype);
    bool ok = archive_verify(archive, tensor, region, error);
    for (const StoredSlice *slice = tensor->slices; slice < tensor->slices + tensor->slice_count;
         slice++) {
        const Region shared = region_overlap(region, slice->region);
        const int64_t col = shared.cols.first, cols = shared.cols.count;
        // If the rows are contiguous both in the file and in `out`, one read gets them all.
        const int64_t step =
            cols == region.cols.count && cols == slice->region.cols.count ? shared.rows.count : 1;
        for (int64_t row = shared.rows.first; ok && cols && row < range_end(shared.rows);
             row += step)
            ok = read_bytes(archive, slice, region_index(slice->region, row, col) * size,
                            (char *)out + region_index(region, row, col) * size, step * cols * size,
                            error);
    }
    return ok;
}
