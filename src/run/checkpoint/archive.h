// Named tensors in a folder's safetensors files, read by boxes: a model's, or a checkpoint's
// weights. A file is fetched, and its header read, once and only if a tensor in it is asked for.
#pragma once

#include <stdatomic.h>

#include "io/hub/model_folder.h"
#include "io/storage/safetensors.h"

extern const char MODEL_FILE[], MODEL_INDEX[], MODEL_CONFIG[];

// Of a matrix. A vector is one row.
typedef struct {
    Range rows, cols;
} Box;

Box box_of_shape(Shape shape);

static inline int64_t box_elements(Box box) {
    return box.rows.count * box.cols.count;
}

// The part of a tensor that one file has.
typedef struct {
    size_t file;
    Box box;
    int64_t start; // 0 until the file's header has given it
    uint64_t checksum;
    bool unverified;
} Piece;

typedef struct {
    char *name;
    Dtype dtype; // in a model, these two are known once it has been found
    Shape shape;
    Piece *pieces; // in the order of their files
    size_t piece_count;
} Archived;

typedef struct {
    char *name;
    char *path; // NULL until its header has been read
} ArchiveFile;

// All zeros is an empty one.
typedef struct {
    ModelFolder folder;
    Archived *tensors;
    ArchiveFile *files;
    size_t tensor_count, file_count;
    json_t *tensor_numbers, *file_numbers; // by name
    const json_t *fingerprints;            // optional, and borrowed: what each file's must be
    bool is_checkpoint;
    bool damaged;              // a checkpoint that has failed to give what it lists
    atomic_llong *on_progress; // optional: counts reads, as a sign of life

    // One file is open at a time: there may be more than a process may open.
    const ArchiveFile *open_file;
    int fd;
} Archive;

// Close the archive whether or not these succeed. The first takes a path or a name on the hub.
bool archive_open_model(Archive *archive, const char *name, const Notes *notes, Error *error);
// The two halves of the first. `file` is a safetensors file or an index; NULL is the usual ones.
bool archive_open_folder(Archive *archive, const char *name, const Notes *notes, Error *error);
bool archive_list(Archive *archive, const char *file, Error *error);
bool archive_open_checkpoint(Archive *archive, const char *folder, const json_t *manifest,
                             Error *error);
void archive_close(Archive *archive);

// Of a file's size and of samples from all through it, which tells if it was written anew.
bool file_fingerprint(const char *path, ShortText *fingerprint, Error *error);

bool archive_has(const Archive *archive, const char *name);

// NULL on failure.
Archived *archive_find(Archive *archive, const char *name, Error *error);

// The file with the first of a found tensor, for messages and links.
const char *archive_path(const Archive *archive, const Archived *tensor);

// Checks the pieces that a box touches, each once. Reading does that too.
bool archive_verify(Archive *archive, Archived *tensor, Box box, Error *error);

// The elements as they are stored.
bool archive_read(Archive *archive, Archived *tensor, Box box, void *out, Error *error);
