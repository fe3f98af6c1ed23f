#include "io/storage/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"

enum { MAX_HEADER_BYTES = 100000000 }; // the format's own limit

bool shape_equal(Shape a, Shape b) {
    return a.rank == b.rank && memcmp(a.sizes, b.sizes, (size_t)a.rank * sizeof *a.sizes) == 0;
}

int64_t shape_elements(Shape shape) {
    int64_t elements = 1;
    for (int i = 0; i < shape.rank; i++)
        elements *= shape.sizes[i];
    return elements;
}

ShortText format_shape(Shape shape) {
    json_t *array = shape_to_json(shape);
    char *text = json_dumps(array, 0);
    ShortText out;
    snprintf(out.text, sizeof out.text, "%s", text);
    free(text);
    json_decref(array);
    return out;
}

json_t *shape_to_json(Shape shape) {
    json_t *array = json_array();
    for (int i = 0; i < shape.rank; i++)
        json_array_append_new(array, json_integer(shape.sizes[i]));
    return array;
}

bool shape_from_json(const json_t *array, Shape *shape) {
    if (!json_is_array(array) || json_array_size(array) > MAX_DIMENSIONS)
        return false;
    *shape = (Shape){.rank = (int)json_array_size(array)};
    double elements = 1;
    for (int i = 0; i < shape->rank; i++) {
        const json_t *size = json_array_get(array, (size_t)i);
        shape->sizes[i] = json_integer_value(size);
        elements *= (double)max_i64(shape->sizes[i], 1);
        if (!json_is_integer(size) || shape->sizes[i] < 0 || elements > 0x1p56)
            return false;
    }
    return true;
}

bool safetensors_open(SafetensorsReader *reader, const char *path, Error *error) {
    *reader = (SafetensorsReader){.path = string_copy(path)};
    reader->fd = file_open_input(path, &reader->size, error);
    uint64_t length;
    if (reader->fd < 0 || !file_read_at(reader->fd, path, 0, &length, sizeof length, error))
        return false;
    // A Git LFS pointer is a text file that begins with "version ".
    if (memcmp(&length, "version ", sizeof length) == 0)
        return fail_input(error, "%s is a Git LFS pointer, not the file itself; run `git lfs pull`",
                          path);
    if (length > MAX_HEADER_BYTES)
        return fail_input(error, "%s is not a safetensors file", path);
    reader->data_start = (int64_t)(sizeof length + length);
    if (reader->data_start > reader->size)
        return fail_input(error, "%s is cut short", path);

    char *header = allocate(length + 1, 1);
    if (file_read_at(reader->fd, path, sizeof length, header, (int64_t)length, error)) {
        reader->tensors = json_object_parse(header, "header", MAX_HEADER_BYTES, error);
        if (!reader->tensors)
            error_prefix(error, "%s is not a safetensors file", path);
    }
    free(header);
    const char *kind = json_get_string(json_object_get(reader->tensors, "__metadata__"), "moxie");
    snprintf(reader->kind.text, sizeof reader->kind.text, "%s", kind ? kind : "");
    json_object_del(reader->tensors, "__metadata__");
    return reader->tensors != NULL;
}

void safetensors_close(SafetensorsReader *reader) {
    if (reader->path && reader->fd >= 0)
        close(reader->fd);
    free(reader->path);
    json_decref(reader->tensors);
    *reader = (SafetensorsReader){0};
}

bool safetensors_has(const SafetensorsReader *reader, const char *name) {
    return json_object_get(reader->tensors, name) != NULL;
}

bool safetensors_find(const SafetensorsReader *reader, const char *name, StoredTensor *tensor,
                      Error *error) {
    json_t *entry = json_object_get(reader->tensors, name), *shape;
    if (!entry)
        return fail_input(error, "%s has no tensor %s", reader->path, name);
    const char *dtype;
    json_int_t begin, end;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &shape, "data_offsets",
                    &begin, &end) != 0 ||
        !shape_from_json(shape, &tensor->shape) || begin < 0 || end < begin)
        return fail_input(error, "%s: the header's entry for %s is malformed", reader->path, name);
    if (!dtype_from_name(dtype, &tensor->dtype))
        return fail_input(error, "%s: %s has type %s, which is not supported", reader->path, name,
                          dtype);
    if (end - begin != shape_elements(tensor->shape) * dtype_size(tensor->dtype))
        return fail_input(error, "%s: the size of %s does not match its shape", reader->path, name);
    if (end > reader->size - reader->data_start)
        return fail_input(error, "%s is cut short, before the end of %s", reader->path, name);
    tensor->start = reader->data_start + begin;
    return true;
}

bool safetensors_read(const SafetensorsReader *reader, const StoredTensor *tensor, int64_t first,
                      int64_t count, void *out, Error *error) {
    REQUIRE(first + count <= shape_elements(tensor->shape));
    const int64_t size = dtype_size(tensor->dtype);
    return file_read_at(reader->fd, reader->path, tensor->start + first * size, out, count * size,
                        error);
}

bool safetensors_read_f32(const SafetensorsReader *reader, const StoredTensor *tensor,
                          int64_t first, int64_t count, float *out, Error *error) {
    REQUIRE(dtype_widens_to_f32(tensor->dtype));
    if (!safetensors_read(reader, tensor, first, count, out, error))
        return false;
    widen_to_f32(out, tensor->dtype, count);
    return true;
}

size_t safetensors_declare(SafetensorsWriter *writer, const char *name, Dtype dtype, Shape shape) {
    const size_t number = writer->names.count;
    string_list_add(&writer->names, name);
    writer->tensors = grow(writer->tensors, number, sizeof *writer->tensors);
    writer->tensors[number] = (StoredTensor){dtype, shape, 0};
    return number;
}

// Assigns each tensor its offset, and returns the JSON header. The format allows no padding between
// tensors, so wider dtypes are placed first, which keeps every tensor aligned.
static char *lay_out(SafetensorsWriter *writer) {
    json_t *header =
        json_pack("{s:{s:s, s:s*}}", "__metadata__", "format", "pt", "moxie", writer->kind);
    int64_t end = 0;
    for (int64_t size = 8; size > 0; size /= 2) {
        for (size_t i = 0; i < writer->names.count; i++) {
            StoredTensor *tensor = &writer->tensors[i];
            if (dtype_size(tensor->dtype) != size)
                continue;
            tensor->start = end;
            end += shape_elements(tensor->shape) * size;
            json_object_set_new(header, writer->names.items[i],
                                json_pack("{s:s, s:o, s:[II]}", "dtype", dtype_name(tensor->dtype),
                                          "shape", shape_to_json(tensor->shape), "data_offsets",
                                          (json_int_t)tensor->start, (json_int_t)end));
        }
    }
    char *text = json_dumps(header, JSON_COMPACT);
    json_decref(header);
    return text;
}

bool safetensors_begin(SafetensorsWriter *writer, const char *path, Error *error) {
    char *text = lay_out(writer);
    const int64_t length = round_up((int64_t)strlen(text), 8);
    char *padded = string_format("%-*s", (int)length, text);
    for (size_t i = 0; i < writer->names.count; i++)
        writer->tensors[i].start += (int64_t)sizeof length + length;
    const bool ok = (writer->file.path || atomic_file_open(&writer->file, path, error)) &&
                    file_write_at(writer->file.fd, path, 0, &length, sizeof length, error) &&
                    file_write_at(writer->file.fd, path, sizeof length, padded, length, error);
    free(padded);
    free(text);
    return ok;
}

bool safetensors_write(SafetensorsWriter *writer, size_t number, int64_t first, int64_t count,
                       const void *data, Error *error) {
    const StoredTensor *tensor = &writer->tensors[number];
    REQUIRE(first + count <= shape_elements(tensor->shape));
    const int64_t size = dtype_size(tensor->dtype);
    return file_write_at(writer->file.fd, writer->file.path, tensor->start + first * size, data,
                         count * size, error);
}

bool safetensors_commit(SafetensorsWriter *writer, Error *error) {
    return atomic_file_commit(&writer->file, error);
}

void safetensors_writer_close(SafetensorsWriter *writer) {
    atomic_file_close(&writer->file);
    string_list_free(&writer->names);
    free(writer->tensors);
    *writer = (SafetensorsWriter){0};
}
