// Reads stored tensors, both of Hugging Face models and of checkpoints. An archive is a set of
// named tensors in a folder's safetensors files. A file is downloaded and its header is parsed only
// when a tensor in it is first asked for.
#pragma once

#include <stdatomic.h>

#include "io/hub/model_folder.h"
#include "io/storage/safetensors.h"

extern const char MODEL_FILE[], MODEL_INDEX[], MODEL_CONFIG[];

// A rectangular part of a matrix. A vector counts as a matrix with one row.
typedef struct {
    Range rows, cols;
} Region;

static inline Region region_of_shape(Shape shape) {
    const int64_t cols = shape.rank ? shape.sizes[shape.rank - 1] : 1;
    return (Region){{0, cols ? shape_elements(shape) / cols : 0}, {0, cols}};
}

static inline int64_t region_elements(Region region) {
    return region.rows.count * region.cols.count;
}

static inline Region region_overlap(Region a, Region b) {
    return (Region){range_overlap(a.rows, b.rows), range_overlap(a.cols, b.cols)};
}

// The row-major index within the region of a row and column of the whole tensor.
static inline int64_t region_index(Region region, int64_t row, int64_t col) {
    return (row - region.rows.first) * region.cols.count + col - region.cols.first;
}

// Large regions are processed in chunks of region_chunk_rows() rows. This is the chunk that starts
// at `row`.
Region region_chunk(Region region, int64_t row, int64_t rows);
int64_t region_chunk_rows(Region region);

// The part of a tensor that is stored in one file. A Hugging Face model has one slice per tensor.
typedef struct {
    size_t file;
    Region region;
    int64_t start; // offset in the file; 0 until the file's header has been parsed
    uint64_t checksum;
    bool unverified; // it has a checksum that has not been checked yet
} StoredSlice;

typedef struct {
    char *name;
    Dtype dtype; // in a Hugging Face model, archive_find() fills in the dtype and shape
    Shape shape;
    StoredSlice *slices; // sorted by file
    size_t slice_count;
} ArchiveTensor;

typedef struct {
    char *name;
    char *path; // NULL until the file is first needed
} ArchiveFile;

// A zeroed struct is an empty archive.
typedef struct {
    ModelFolder folder;
    ArchiveTensor *tensors;
    ArchiveFile *files;
    size_t tensor_count, file_count;
    json_t *tensor_numbers, *file_numbers; // map names to indices in the two arrays
    const json_t *fingerprints;     // optional, borrowed: maps file names to expected fingerprints
    bool is_local;                  // made by archive_create()
    bool is_checkpoint;             // the dtypes and shapes come from a manifest
    bool damaged;                   // a listed slice was missing, unreadable or corrupt
    atomic_llong *progress_counter; // optional: incremented on each read, for the watchdog

    // Only one file is kept open, since a model may have more files than a process can open.
    const ArchiveFile *open_file;
    int fd;
} Archive;

// Opens a model by its path or hub name. Close the archive whether or not opening succeeds.
bool archive_open_model(Archive *archive, const char *name, const Notes *notes, Error *error);

// archive_open_model() in two steps. `file` is a safetensors file, an index, or NULL for defaults.
bool archive_open_folder(Archive *archive, const char *name, const Notes *notes, Error *error);
bool archive_list(Archive *archive, const char *file, Error *error);
void archive_close(Archive *archive);

// Creates an empty archive for a local folder. Add all of one file's slices before the next file's.
Archive archive_create(const char *folder);
ArchiveTensor *archive_add(Archive *archive, const char *name, const char *file, StoredSlice slice);

// Both return NULL for an unknown name. Only archive_find() opens files or sets `error`.
ArchiveTensor *archive_lookup(const Archive *archive, const char *name);
ArchiveTensor *archive_find(Archive *archive, const char *name, Error *error);

static inline bool archive_has(const Archive *archive, const char *name) {
    return archive_lookup(archive, name) != NULL;
}

// The path of the file with the tensor's first slice, for messages and hard links.
const char *archive_path(const Archive *archive, const ArchiveTensor *tensor);

// Sets each tensor's expected checksum. `checksums` maps names to hex digests, and may be NULL.
void archive_expect_checksums(Archive *archive, json_t *checksums);

// Reads a whole slice in chunks, passes each to `consume` unless that is NULL, and then checks the
// slice's checksum. A slice that had no checksum gets one.
typedef void (*ChunkConsumer)(void *context, Region chunk, const char *bytes);
bool archive_scan(Archive *archive, ArchiveTensor *tensor, StoredSlice *slice,
                  ChunkConsumer consume, void *context, Error *error);

// Checks the checksums of the slices that overlap the region. Each slice is checked only once.
bool archive_verify(Archive *archive, ArchiveTensor *tensor, Region region, Error *error);

// Verifies a region, and assembles it in its stored dtype from the slices that overlap it.
bool archive_read(Archive *archive, ArchiveTensor *tensor, Region region, void *out, Error *error);

// A hash of a file's size and of samples spread through it, which shows if it was rewritten.
bool file_fingerprint(const char *path, ShortText *fingerprint, Error *error);
