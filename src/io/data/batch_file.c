#include "io/data/batch_file.h"

#include <stdlib.h>
#include <xxhash.h>

#include "io/storage/safetensors.h"

enum { IGNORED_LABEL = -100 };

typedef struct {
    const char *name;
    int64_t limit;       // values lie in [0, limit)
    bool may_be_ignored; // IGNORED_LABEL is allowed too
    bool may_be_one_row; // shape [1, S] is broadcast to every sequence
} BatchField;

static bool check_shape(const SafetensorsReader *reader, BatchField field,
                        const StoredTensor *stored, const Batch *batch, Error *error) {
    const Shape whole = {2, {batch->sequences, batch->seq_len}}, row = {2, {1, batch->seq_len}};
    if (stored->dtype != DTYPE_I32 && stored->dtype != DTYPE_I64)
        return fail_input(error, "%s: %s must be I32 or I64, not %s", reader->path, field.name,
                          dtype_name(stored->dtype));
    if (!shape_equal(stored->shape, whole) &&
        !(field.may_be_one_row && shape_equal(stored->shape, row)))
        return fail_input(error, "%s: %s has shape %s, but input_ids has %s", reader->path,
                          field.name, format_shape(stored->shape).text, format_shape(whole).text);
    return true;
}

static bool read_field(const SafetensorsReader *reader, BatchField field, const Batch *batch,
                       int32_t *out, Error *error) {
    StoredTensor stored;
    if (!safetensors_find(reader, field.name, &stored, error) ||
        !check_shape(reader, field, &stored, batch, error))
        return false;
    const int64_t count = shape_elements(stored.shape);
    void *values = allocate((size_t)count, (size_t)dtype_size(stored.dtype));
    bool ok = safetensors_read(reader, &stored, 0, count, values, error);
    for (int64_t i = 0; ok && i < batch->sequences * batch->seq_len; i++) {
        const long long value = stored.dtype == DTYPE_I64 ? ((int64_t *)values)[i % count]
                                                          : ((int32_t *)values)[i % count];
        if ((value < 0 || value >= field.limit) &&
            !(field.may_be_ignored && value == IGNORED_LABEL))
            ok = fail_input(error, "%s: %s[%lld, %lld] is %lld, outside 0 to %lld", reader->path,
                            field.name, (long long)(i / batch->seq_len),
                            (long long)(i % batch->seq_len), value, (long long)field.limit - 1);
        out[i] = (int32_t)value;
    }
    free(values);
    return ok;
}

// Shifts the labels left within each document, so that a token's target is the next label.
static void shift_labels(Batch *batch) {
    batch_find_documents(batch);
    const int32_t *labels = batch_shift(batch, batch->targets, 1, IGNORED_LABEL);
    for (int64_t t = 0; t < batch->sequences * batch->seq_len; t++)
        batch->targets[t] = labels[t] == IGNORED_LABEL ? NO_TARGET : labels[t];
}

static bool read_padding(Batch *batch, const SafetensorsReader *reader, Error *error) {
    if (!read_field(reader, (BatchField){"attention_mask", 2}, batch, batch->token_mask, error))
        return false;
    bool begun = false;
    for (int64_t t = 0; t < batch->sequences * batch->seq_len; t++) {
        begun &= t % batch->seq_len != 0;
        if (begun && batch->token_mask[t] && !batch->token_mask[t - 1] && batch->positions[t] != 0)
            return fail_input(error,
                              "%s: attention_mask has padding inside a document, in row %lld",
                              reader->path, (long long)(t / batch->seq_len));
        begun |= batch->token_mask[t];
        batch->positions[t] = batch->token_mask[t] ? batch->positions[t] : PADDING;
    }
    return true;
}

static bool read_batch(Batch *batch, const SafetensorsReader *reader, int64_t vocab_size,
                       const Notes *notes, Error *error) {
    StoredTensor ids;
    if (!safetensors_find(reader, "input_ids", &ids, error))
        return false;
    if (ids.shape.rank != 2 || shape_elements(ids.shape) == 0 ||
        shape_elements(ids.shape) > INT32_MAX)
        return fail_input(error, "%s: input_ids must be [sequences, tokens], not %s", reader->path,
                          format_shape(ids.shape).text);
    *batch = batch_create(ids.shape.sizes[0], ids.shape.sizes[1]);
    for (int64_t t = 0; t < shape_elements(ids.shape); t++)
        batch->positions[t] = (int32_t)(t % batch->seq_len);

    const char *labels = safetensors_has(reader, "labels") ? "labels" : "input_ids";
    if (!read_field(reader, (BatchField){"input_ids", vocab_size}, batch, batch->ids, error) ||
        !read_field(reader, (BatchField){labels, vocab_size, .may_be_ignored = true}, batch,
                    batch->targets, error))
        return false;
    if (safetensors_has(reader, "position_ids") &&
        !read_field(reader, (BatchField){"position_ids", INT32_MAX, .may_be_one_row = true}, batch,
                    batch->positions, error))
        return false;
    if (safetensors_has(reader, "attention_mask") && !read_padding(batch, reader, error))
        return false;
    shift_labels(batch);

    static const char *const USED[] = {"input_ids", "labels", "position_ids", "attention_mask",
                                       NULL};
    const char *name;
    json_t *entry;
    json_object_foreach (reader->tensors, name, entry) {
        if (!text_is_among(name, USED))
            note(notes,
                 "%s: %s is not used; a batch has input_ids, labels, position_ids and "
                 "attention_mask",
                 reader->path, name);
    }
    return true;
}

bool batch_file_read(Batch *batch, const char *path, int64_t vocab_size, const Notes *notes,
                     Error *error) {
    *batch = (Batch){0};
    SafetensorsReader reader;
    const bool ok = safetensors_open(&reader, path, error) &&
                    read_batch(batch, &reader, vocab_size, notes, error);
    safetensors_close(&reader);
    return ok;
}

static void fetch(const void *argument, int64_t index, const Batch *out) {
    const Batch sequence = batch_sequence(argument, index);
    const size_t bytes = (size_t)out->seq_len * sizeof(int32_t);
    memcpy(out->ids, sequence.ids, bytes);
    memcpy(out->targets, sequence.targets, bytes);
    memcpy(out->positions, sequence.positions, bytes);
}

SequenceSource batch_source(const Batch *batch) {
    return (SequenceSource){fetch, batch};
}

uint64_t batch_fingerprint(const Batch *batch) {
    const int32_t *const arrays[] = {batch->ids, batch->targets, batch->positions};
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        hash = XXH3_64bits_withSeed(
            arrays[i], (size_t)(batch->sequences * batch->seq_len) * sizeof(int32_t), hash);
    return hash;
}
