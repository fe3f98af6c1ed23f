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

// Converts a row and column of the whole tensor into a row-major index within the region.
static inline int64_t region_index(Region region, int64_t row, int64_t col) {
    return (row - region.rows.first) * region.cols.count + col - region.cols.first;
}

// Large regions are processed in chunks of region_chunk_rows() rows. region_chunk() returns the
// chunk that starts at `row` and has at most `rows` rows.
Region region_chunk(Region region, int64_t row, int64_t rows);
int64_t region_chunk_rows(Region region);

// The part of a tensor that is stored in one file. A Hugging Face model has one slice per tensor.
typedef struct {
    size_t file; // index in Archive.files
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
    const json_t *fingerprints;     // optional, borrowed: each file's expected file_fingerprint()
    bool is_local;                  // made by archive_create(), so no file is downloaded
    bool is_checkpoint;             // the dtypes and shapes come from a manifest
    bool damaged;                   // a listed slice was missing, unreadable or corrupt
    atomic_llong *progress_counter; // optional: incremented on each read, for the watchdog

    // Only one file is kept open, since a model may have more files than a process can open.
    const ArchiveFile *open_file;
    int fd;
} Archive;

// Opens a model by its path or hub name. Call archive_close() whether or not opening succeeds.
bool archive_open_model(Archive *archive, const char *name, const Notes *notes, Error *error);

// The two steps of archive_open_model(): the first opens the folder, and the second lists the
// tensors in `file`, which is a safetensors file or a JSON index of such files. If `file` is NULL,
// archive_list() tries MODEL_FILE and then MODEL_INDEX.
bool archive_open_folder(Archive *archive, const char *name, const Notes *notes, Error *error);
bool archive_list(Archive *archive, const char *file, Error *error);
void archive_close(Archive *archive);

// Creates an empty archive for a local folder. Call archive_add() for all the slices in one file
// before those in the next file, so that each tensor's slices stay sorted by file.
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

// Reads a region of a tensor into `out`, in the stored dtype. It first checks the checksums of the
// slices that overlap the region.
bool archive_read(Archive *archive, ArchiveTensor *tensor, Region region, void *out, Error *error);

// Hashes a file's size and evenly spaced samples of its contents. This detects a rewritten file
// without reading all of it, but it may miss a small change.
bool file_fingerprint(const char *path, ShortText *fingerprint, Error *error);
