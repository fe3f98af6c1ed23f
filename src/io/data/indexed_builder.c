#include "io/data/indexed_builder.h"

#include <stdlib.h>
#include <unistd.h>

#include "io/data/mapping.h"
#include "io/data/permissions.h"

enum { BUFFER_BYTES = 1 << 20, MEGATRON_U16_LIMIT = 65500 };

static bool buffered_open(BufferedFile *out, const IndexedBuilder *b, const char *extension,
                          Error *error) {
    out->checksum = allocated(XXH3_createState());
    XXH3_64bits_reset(out->checksum);
    char *path = string_format("%s%s", b->prefix, extension);
    const bool ok =
        precreate_with_mode(path, b->mode, error) && atomic_file_open(&out->file, path, error);
    free(path);
    return ok;
}

static void buffered_close(BufferedFile *out) {
    atomic_file_close(&out->file);
    bytes_free(&out->pending);
    XXH3_freeState(out->checksum);
}

static bool buffered_flush(BufferedFile *out, Error *error) {
    const int64_t size = (int64_t)out->pending.size;
    XXH3_64bits_update(out->checksum, out->pending.data, out->pending.size);
    out->pending.size = 0;
    out->written += size;
    return file_write_at(out->file.fd, out->file.path, out->written - size, out->pending.data, size,
                         error);
}

static bool buffered_write(BufferedFile *out, const void *data, size_t size, Error *error) {
    bytes_append(&out->pending, data, size);
    return out->pending.size < BUFFER_BYTES || buffered_flush(out, error);
}

bool builder_open(IndexedBuilder *b, const char *prefix, mode_t mode, int64_t vocab_size,
                  bool has_mask, Error *error) {
    *b = (IndexedBuilder){prefix, .mode = mode,
                          .type = vocab_size < MEGATRON_U16_LIMIT ? TOKEN_U16 : TOKEN_I32,
                          .longest_sequence = INT32_MAX};
    for (DatasetFile kind = 0; kind < FILE_SIDECAR; kind++) {
        if ((kind != FILE_MASK || has_mask) &&
            !buffered_open(&b->files[kind], b, DATASET_EXTENSIONS[kind], error))
            return false;
    }
    return buffered_open(&b->lengths, b, ".lengths", error);
}

void builder_close(IndexedBuilder *b) {
    for (DatasetFile kind = 0; kind < FILE_SIDECAR; kind++)
        buffered_close(&b->files[kind]);
    buffered_close(&b->lengths);
    bytes_free(&b->continuations);
}

static bool end_sequence(IndexedBuilder *b, int64_t length, Error *error) {
    b->sequences++;
    b->length -= length;
    return buffered_write(&b->lengths, &(int32_t){(int32_t)length}, sizeof(int32_t), error);
}

static bool add_ids(IndexedBuilder *b, const int32_t *ids, size_t count, Error *error) {
    BufferedFile *bin = &b->files[FILE_BIN];
    if (b->type == TOKEN_I32)
        return buffered_write(bin, ids, count * sizeof *ids, error);
    uint16_t *narrow = (void *)bytes_reserve(&bin->pending, count * sizeof *narrow);
    for (size_t i = 0; i < count; i++)
        narrow[i] = (uint16_t)ids[i];
    bin->pending.size += count * sizeof *narrow;
    return buffered_write(bin, NULL, 0, error);
}

bool builder_add(IndexedBuilder *b, const int32_t *ids, const char *mask, int64_t count,
                 Error *error) {
    b->tokens += count;
    b->length += count;
    while (b->length > b->longest_sequence) {
        if (!end_sequence(b, b->longest_sequence, error))
            return false;
        bytes_append(&b->continuations, &b->sequences, sizeof b->sequences);
    }
    BufferedFile *masks = &b->files[FILE_MASK];
    return add_ids(b, ids, (size_t)count, error) &&
           (!masks->checksum || buffered_write(masks, mask, (size_t)count, error));
}

bool builder_end_document(IndexedBuilder *b, Error *error) {
    b->documents++;
    return end_sequence(b, b->length, error);
}

static bool write_index(IndexedBuilder *b, DataContext *context, const int32_t *lengths,
                        Error *error) {
    BufferedFile *index = &b->files[FILE_IDX];
    const IndexHeader header = {INDEX_MAGIC, INDEX_VERSION, (uint8_t)b->type,
                                (uint64_t)b->sequences, (uint64_t)b->documents + 1};
    const int64_t *continuations = (const void *)b->continuations.data, count = b->sequences;
    size_t continuation = 0;
    int64_t offset = 0;
    bool ok = buffered_write(index, &header, sizeof header, error);
    for (int64_t item = 0; ok && item <= 3 * count; item++) { // lengths, offsets, boundaries
        const int64_t boundary = item - 2 * count;
        if (item < count) {
            ok = buffered_write(index, &lengths[item], sizeof *lengths, error);
        } else if (boundary < 0) {
            ok = buffered_write(index, &offset, sizeof offset, error);
            offset += lengths[item - count] * token_type_size(b->type);
        } else if (continuation < b->continuations.size / sizeof *continuations &&
                   continuations[continuation] == boundary) {
            continuation++;
        } else {
            ok = buffered_write(index, &boundary, sizeof boundary, error);
        }
        if (item % BUFFER_BYTES == 0)
            data_report_progress(context, "indexing", b->prefix, item, 3 * count);
    }
    return ok;
}

static void remove_file(const char *prefix, DatasetFile kind) {
    char *path = dataset_file_path(prefix, kind);
    unlink(path);
    free(path);
}

bool builder_finish(IndexedBuilder *b, DataContext *context, Sidecar *sidecar, Error *error) {
    Mapping lengths = {0};
    bool ok = buffered_flush(&b->lengths, error) && atomic_file_close_fd(&b->lengths.file, error) &&
              mapping_open(&lengths, b->lengths.file.partial_path, error) &&
              write_index(b, context, (const void *)lengths.bytes, error);
    mapping_close(&lengths);
    for (DatasetFile kind = 0; ok && kind < FILE_SIDECAR; kind++) {
        if (b->files[kind].checksum && (ok = buffered_flush(&b->files[kind], error)))
            sidecar->checksums[kind] = XXH3_64bits_digest(b->files[kind].checksum);
    }
    if (!ok)
        return false;
    // The old files go first, because they would not match the checksums in the new sidecar.
    remove_file(b->prefix, FILE_IDX);
    remove_file(b->prefix, FILE_MASK);
    remove_file(b->prefix, FILE_BIN);
    ok = sidecar_write(sidecar, b->prefix, b->mode, error);
    for (DatasetFile kind = 0; ok && kind < FILE_SIDECAR; kind++)
        ok = !b->files[kind].checksum || atomic_file_commit(&b->files[kind].file, error);
    return ok;
}
