// A file's content from start to end, unpacked if it is gzip or zstd.
#pragma once

#include <iconv.h>
#include <zlib.h>
#include <zstd.h>

#include "base/bytes.h"

enum { STREAM_BLOCK = 1 << 16 };

typedef struct {
    int64_t position, size; // in bytes of the file on disk
    bool is_compressed, has_ended;

    // The remaining fields are private to stream.c.
    const char *path;
    int fd;
    ZSTD_inBuffer input; // what is in `raw`
    bool is_gzip, within_member, decodes, has_begun;
    z_stream gzip;
    ZSTD_DCtx *zstd;
    iconv_t converter; // NULL unless it is UTF-16
    Bytes block;       // unpacked, and not yet passed on
    unsigned char raw[STREAM_BLOCK];
} InputStream;

// With `decodes`, UTF-16 comes as UTF-8, and without a byte-order mark. Returns NULL on failure.
InputStream *stream_open(const char *path, bool decodes, Error *error);
void stream_close(InputStream *stream);

// Appends blocks until there are at least `size` bytes, or the content ends.
bool stream_fill(InputStream *stream, Bytes *bytes, size_t size, Error *error);
