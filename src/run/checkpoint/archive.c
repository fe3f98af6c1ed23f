#include "run/checkpoint/archive.h"

#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

#include "run/checkpoint/archive_listing.h"
#include "run/checkpoint/checksum.h"

const char MODEL_FILE[] = "model.safetensors", MODEL_INDEX[] = "model.safetensors.index.json",
           MODEL_CONFIG[] = "config.json";

Box box_of_shape(Shape shape) {
    const int64_t cols = shape.rank ? shape.sizes[shape.rank - 1] : 1;
    return (Box){{0, cols ? shape_elements(shape) / cols : 0}, {0, cols}};
}

static Box box_overlap(Box a, Box b) {
    return (Box){range_overlap(a.rows, b.rows), range_overlap(a.cols, b.cols)};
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
        free(archive->tensors[i].pieces);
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

bool archive_has(const Archive *archive, const char *name) {
    return archive_lookup(archive, name) != NULL;
}

static int compare_files(const void *file, const void *piece) {
    const size_t a = *(const size_t *)file, b = ((const Piece *)piece)->file;
    return (a > b) - (a < b);
}

static bool place_piece(const Archive *archive, const SafetensorsReader *reader, Archived *tensor,
                        Piece *piece, Error *error) {
    StoredTensor stored;
    if (!safetensors_find(reader, tensor->name, &stored, error))
        return false;
    const Box box = box_of_shape(stored.shape);
    if (!archive->is_checkpoint) {
        tensor->dtype = stored.dtype;
        tensor->shape = stored.shape;
        piece->box = box;
    } else if (stored.dtype != tensor->dtype || box.rows.count != piece->box.rows.count ||
               box.cols.count != piece->box.cols.count) {
        return fail_input(error, "%s: %s has the wrong type or shape", reader->path, tensor->name);
    }
    piece->start = stored.start;
    return true;
}

// A fault in one of them matters only if that is asked for.
static void place_all(const Archive *archive, const SafetensorsReader *reader, size_t file) {
    Error unused;
    const char *name;
    json_t *entry;
    json_object_foreach (reader->tensors, name, entry) {
        Archived *tensor = archive_lookup(archive, name);
        Piece *piece = tensor ? bsearch(&file, tensor->pieces, tensor->piece_count, sizeof *piece,
                                        compare_files)
                              : NULL;
        if (piece)
            place_piece(archive, reader, tensor, piece, &unused);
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
        const Range part = share_of(size, SAMPLES, i);
        const int64_t count = min_i64(part.count, SAMPLE_BYTES);
        ok = file_read_at(fd, path, range_end(part) - count, bytes, count, error);
        hash = ok ? XXH3_64bits_withSeed(bytes, (size_t)count, hash) : 0;
    }
    if (fd >= 0)
        close(fd);
    *fingerprint = format_hash(hash);
    return ok;
}

// A hard link changes with the file that it was made from, if that is overwritten in place.
static bool check_fingerprint(const Archive *archive, const ArchiveFile *file, Error *error) {
    const char *expected = json_string_value(json_object_get(archive->fingerprints, file->name));
    ShortText found;
    return !expected || (file_fingerprint(file->path, &found, error) &&
                         (strcmp(found.text, expected) == 0 ||
                          fail_input(error,
                                     "%s has changed since the run began; if it is a link to a "
                                     "file of model.weights, restore that",
                                     file->path)));
}

static bool locate(Archive *archive, Archived *tensor, Piece *piece, Error *error) {
    if (piece->start)
        return true;
    ArchiveFile *file = &archive->files[piece->file];
    if (!file->path && !model_folder_require(&archive->folder, file->name, &file->path, error))
        return fail_within(error, "cannot read %s", tensor->name);
    SafetensorsReader reader = {0};
    const bool ok = check_fingerprint(archive, file, error) &&
                    safetensors_open(&reader, file->path, error) &&
                    place_piece(archive, &reader, tensor, piece, error);
    if (ok)
        place_all(archive, &reader, piece->file);
    safetensors_close(&reader);
    return ok;
}

Archived *archive_find(Archive *archive, const char *name, Error *error) {
    Archived *tensor = archive_lookup(archive, name);
    if (!tensor)
        error_set(error, ERROR_INPUT, "%s has no tensor %s", archive->folder.name, name);
    return tensor && (archive->is_checkpoint || locate(archive, tensor, tensor->pieces, error))
               ? tensor
               : NULL;
}

const char *archive_path(const Archive *archive, const Archived *tensor) {
    const char *path = archive->files[tensor->pieces->file].path;
    return path ? path : archive->folder.name;
}

static bool read_bytes(Archive *archive, const Piece *piece, int64_t offset, void *out,
                       int64_t size, Error *error) {
    const ArchiveFile *file = &archive->files[piece->file];
    if (archive->open_file != file) {
        close_file(archive);
        archive->fd = file_open_input(file->path, &(int64_t){0}, error);
        if (archive->fd < 0)
            return false;
        archive->open_file = file;
    }
    if (archive->on_progress)
        atomic_fetch_add_explicit(archive->on_progress, 1, memory_order_relaxed);
    return file_read_at(archive->fd, file->path, piece->start + offset, out, size, error);
}

// Reads all of it, since only the whole has a checksum.
static bool verify_piece(Archive *archive, const Archived *tensor, Piece *piece, Error *error) {
    const int64_t bytes = box_elements(piece->box) * dtype_size(tensor->dtype),
                  step = min_i64(bytes, 1 << 20);
    void *buffer = reallocate(NULL, (size_t)step, 1);
    XXH3_state_t *hash = XXH3_createState();
    REQUIRE(XXH3_64bits_reset(hash) == XXH_OK);
    bool ok = true;
    for (int64_t at = 0; ok && at < bytes; at += step) {
        const int64_t size = min_i64(step, bytes - at);
        ok = read_bytes(archive, piece, at, buffer, size, error);
        if (ok)
            XXH3_64bits_update(hash, buffer, (size_t)size);
    }
    ok = ok && (XXH3_64bits_digest(hash) == piece->checksum ||
                fail_input(error, "%s: %s does not match its checksum",
                           archive->files[piece->file].path, tensor->name));
    piece->unverified = !ok;
    XXH3_freeState(hash);
    free(buffer);
    return ok;
}

bool archive_verify(Archive *archive, Archived *tensor, Box box, Error *error) {
    for (Piece *piece = tensor->pieces; piece < tensor->pieces + tensor->piece_count; piece++) {
        if (piece->unverified && box_elements(box_overlap(box, piece->box)) &&
            !(locate(archive, tensor, piece, error) &&
              verify_piece(archive, tensor, piece, error))) {
            archive->damaged = true;
            return false;
        }
    }
    return true;
}

static int64_t element_in(Box box, int64_t row, int64_t col) {
    return (row - box.rows.first) * box.cols.count + col - box.cols.first;
}

bool archive_read(Archive *archive, Archived *tensor, Box box, void *out, Error *error) {
    REQUIRE(box_elements(box_overlap(box, box_of_shape(tensor->shape))) == box_elements(box));
    const int64_t size = dtype_size(tensor->dtype);
    bool ok = archive_verify(archive, tensor, box, error);
    for (const Piece *piece = tensor->pieces; piece < tensor->pieces + tensor->piece_count;
         piece++) {
        const Box shared = box_overlap(box, piece->box);
        const int64_t col = shared.cols.first, cols = shared.cols.count;
        const int64_t step =
            cols == box.cols.count && cols == piece->box.cols.count ? shared.rows.count : 1;
        for (int64_t row = shared.rows.first; ok && cols && row < range_end(shared.rows);
             row += step)
            ok = read_bytes(archive, piece, element_in(piece->box, row, col) * size,
                            (char *)out + element_in(box, row, col) * size, step * cols * size,
                            error);
    }
    return ok;
}
