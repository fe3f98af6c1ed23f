// The safetensors format: a 64-bit header length, a JSON header, then the tensors' bytes.
// Reads and writes are by range, so no tensor has to fit in memory.
#pragma once

#include <jansson.h>

#include "base/dtype.h"
#include "base/file.h"
#include "base/text.h"

enum { MAX_DIMENSIONS = 4 };

typedef struct {
    int rank;
    int64_t sizes[MAX_DIMENSIONS];
} Shape;

bool shape_equal(Shape a, Shape b);
int64_t shape_elements(Shape shape);
ShortText format_shape(Shape shape);
json_t *shape_to_json(Shape shape);
bool shape_from_json(const json_t *array, Shape *shape); // false if malformed or absurdly large

typedef struct {
    Dtype dtype;
    Shape shape;
    int64_t start; // the byte offset in the file
} StoredTensor;

typedef struct {
    char *path;
    int fd;
    json_t *tensors; // by name
    ShortText kind;  // the "moxie" field of the metadata, or empty
    int64_t data_start, size;
} SafetensorsReader;

// Close the reader whether or not this succeeds.
bool safetensors_open(SafetensorsReader *reader, const char *path, Error *error);
void safetensors_close(SafetensorsReader *reader);

bool safetensors_has(const SafetensorsReader *reader, const char *name);
bool safetensors_find(const SafetensorsReader *reader, const char *name, StoredTensor *tensor,
                      Error *error);

// These read elements [first, first + count), as they are stored or converted to floats.
bool safetensors_read(const SafetensorsReader *reader, const StoredTensor *tensor, int64_t first,
                      int64_t count, void *out, Error *error);
bool safetensors_read_f32(const SafetensorsReader *reader, const StoredTensor *tensor,
                          int64_t first, int64_t count, float *out, Error *error);

// To write a file, call safetensors_declare() for every tensor, and then safetensors_begin(). Write
// the data in any order, and finish with safetensors_commit(). Wider dtypes are stored first.
typedef struct {
    AtomicFile file; // safetensors_begin() opens it, unless it is already open
    StringList names;
    StoredTensor *tensors;
    const char *kind; // optional: the "moxie" metadata field, which marks the file as Moxie's
} SafetensorsWriter;

// Returns the tensor's number, counting from 0.
size_t safetensors_declare(SafetensorsWriter *writer, const char *name, Dtype dtype, Shape shape);
bool safetensors_begin(SafetensorsWriter *writer, const char *path, Error *error);
bool safetensors_write(SafetensorsWriter *writer, size_t number, int64_t first, int64_t count,
                       const void *data, Error *error);
bool safetensors_commit(SafetensorsWriter *writer, Error *error);
void safetensors_writer_close(SafetensorsWriter *writer);
