// Reads a file sequentially, decompressing gzip and zstd.
#pragma once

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
    ZSTD_inBuffer input; // the unread part of `raw`
    bool is_gzip, within_member, decodes, has_begun;
    z_stream gzip;
    ZSTD_DCtx *zstd;
    const char *utf16; // the encoding's name, or NULL unless the file is UTF-16
    Bytes block;       // decompressed bytes that the caller has not received yet
    unsigned char raw[STREAM_BLOCK];
} InputStream;

// `decodes` converts UTF-16 to UTF-8 and drops a byte-order mark. Returns NULL on failure.
InputStream *stream_open(const char *path, bool decodes, Error *error);
void stream_close(InputStream *stream);

// Appends blocks to `bytes` until it holds at least `size` bytes, or the content ends.
bool stream_fill(InputStream *stream, Bytes *bytes, size_t size, Error *error);
