#include "io/data/token_writer.h"

#include <stdlib.h>
#include <unistd.h>

#include "io/data/mapping.h"
#include "io/data/permissions.h"

enum { SINK_BYTES = 1 << 20, MEGATRONS_U16_LIMIT = 65500 };

static bool sink_open(Sink *sink, const TokenWriter *w, const char *extension, Error *error) {
    sink->checksum = allocated(XXH3_createState());
    XXH3_64bits_reset(sink->checksum);
    char *path = string_format("%s%s", w->prefix, extension);
    const bool ok =
        prepare_mode(path, w->mode, error) && atomic_file_open(&sink->file, path, error);
    free(path);
    return ok;
}

static void sink_close(Sink *sink) {
    atomic_file_close(&sink->file);
    bytes_free(&sink->pending);
    XXH3_freeState(sink->checksum);
}

static bool sink_flush(Sink *sink, Error *error) {
    const int64_t size = (int64_t)sink->pending.size;
    XXH3_64bits_update(sink->checksum, sink->pending.data, sink->pending.size);
    sink->pending.size = 0;
    sink->written += size;
    return file_write_at(sink->file.fd, sink->file.path, sink->written - size, sink->pending.data,
                         size, error);
}

static bool sink_add(Sink *sink, const void *data, size_t size, Error *error) {
    bytes_append(&sink->pending, data, size);
    return sink->pending.size < SINK_BYTES || sink_flush(sink, error);
}

bool writer_open(TokenWriter *w, const char *prefix, mode_t mode, int64_t vocab_size, bool has_mask,
                 Error *error) {
    *w = (TokenWriter){prefix, .mode = mode,
                       .type = vocab_size < MEGATRONS_U16_LIMIT ? TOKEN_U16 : TOKEN_I32,
                       .longest_sequence = INT32_MAX};
    for (DatasetFile kind = 0; kind < FILE_SIDECAR; kind++) {
        if ((kind != FILE_MASK || has_mask) &&
            !sink_open(&w->sinks[kind], w, DATASET_EXTENSIONS[kind], error))
            return false;
    }
    return sink_open(&w->lengths, w, ".lengths", error);
}

void writer_close(TokenWriter *w) {
    for (DatasetFile kind = 0; kind < FILE_SIDECAR; kind++)
        sink_close(&w->sinks[kind]);
    sink_close(&w->lengths);
    bytes_free(&w->joins);
}

static bool end_sequence(TokenWriter *w, int64_t length, Error *error) {
    w->sequences++;
    w->length -= length;
    return sink_add(&w->lengths, &(int32_t){(int32_t)length}, sizeof(int32_t), error);
}

static bool add_ids(TokenWriter *w, const int32_t *ids, size_t count, Error *error) {
    Sink *bin = &w->sinks[FILE_BIN];
    if (w->type == TOKEN_I32)
        return sink_add(bin, ids, count * sizeof *ids, error);
    uint16_t *narrow = (void *)bytes_reserve(&bin->pending, count * sizeof *narrow);
    for (size_t i = 0; i < count; i++)
        narrow[i] = (uint16_t)ids[i];
    bin->pending.size += count * sizeof *narrow;
    return sink_add(bin, NULL, 0, error);
}

bool writer_add(TokenWriter *w, const int32_t *ids, const char *mask, int64_t count, Error *error) {
    w->tokens += count;
    w->length += count;
    while (w->length > w->longest_sequence) {
        if (!end_sequence(w, w->longest_sequence, error))
            return false;
        bytes_append(&w->joins, &w->sequences, sizeof w->sequences);
    }
    Sink *masks = &w->sinks[FILE_MASK];
    return add_ids(w, ids, (size_t)count, error) &&
           (!masks->checksum || sink_add(masks, mask, (size_t)count, error));
}

bool writer_end_document(TokenWriter *w, Error *error) {
    w->documents++;
    return end_sequence(w, w->length, error);
}

static bool write_index(TokenWriter *w, DataContext *data_context, const int32_t *lengths,
                        Error *error) {
    Sink *index = &w->sinks[FILE_IDX];
    const IndexHeader header = {INDEX_MAGIC, INDEX_VERSION, (uint8_t)w->type,
                                (uint64_t)w->sequences, (uint64_t)w->documents + 1};
    const int64_t *joins = (const void *)w->joins.data, count = w->sequences;
    size_t join = 0;
    int64_t offset = 0;
    bool ok = sink_add(index, &header, sizeof header, error);
    for (int64_t item = 0; ok && item <= 3 * count; item++) { // the three arrays in turn
        const int64_t mark = item - 2 * count;
        if (item < count) {
            ok = sink_add(index, &lengths[item], sizeof *lengths, error);
        } else if (mark < 0) {
            ok = sink_add(index, &offset, sizeof offset, error);
            offset += lengths[item - count] * token_type_size(w->type);
        } else if (join < w->joins.size / sizeof *joins && joins[join] == mark) {
            join++;
        } else {
            ok = sink_add(index, &mark, sizeof mark, error);
        }
        if (item % SINK_BYTES == 0)
            data_report_progress(data_context, "indexing", w->prefix, item, 3 * count);
    }
    return ok;
}

static void remove_file(const char *prefix, DatasetFile kind) {
    char *path = dataset_file_path(prefix, kind);
    unlink(path);
    free(path);
}

bool writer_finish(TokenWriter *w, DataContext *data_context, Sidecar *sidecar, Error *error) {
    Mapping lengths = {0};
    bool ok = sink_flush(&w->lengths, error) && atomic_file_finish(&w->lengths.file, error) &&
              mapping_open(&lengths, w->lengths.file.partial_path, error) &&
              write_index(w, data_context, (const void *)lengths.bytes, error);
    mapping_close(&lengths);
    for (DatasetFile kind = 0; ok && kind < FILE_SIDECAR; kind++) {
        if (w->sinks[kind].checksum && (ok = sink_flush(&w->sinks[kind], error)))
            sidecar->checksums[kind] = XXH3_64bits_digest(w->sinks[kind].checksum);
    }
    if (!ok)
        return false;
    remove_file(w->prefix, FILE_IDX);
    remove_file(w->prefix, FILE_MASK);
    remove_file(w->prefix, FILE_BIN); // so that no file ever lies beside another's checksum
    ok = sidecar_write(sidecar, w->prefix, w->mode, error);
    for (DatasetFile kind = 0; ok && kind < FILE_SIDECAR; kind++)
        ok = !w->sinks[kind].checksum || atomic_file_commit(&w->sinks[kind].file, error);
    return ok;
}
