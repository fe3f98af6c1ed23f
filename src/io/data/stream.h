// A file's content from start to end, unpacked if it is gzip or zstd.
#pragma once

#include "base/bytes.h"

typedef struct Stream Stream;

// With `decodes`, UTF-16 comes as UTF-8, and without a byte-order mark. Returns NULL on failure.
Stream *stream_open(const char *path, bool decodes, Error *error);
void stream_close(Stream *stream);

// Appends blocks until there are at least `size` bytes, or the content ends.
bool stream_fill(Stream *stream, Bytes *bytes, size_t size, Error *error);

bool stream_has_ended(const Stream *stream);
bool stream_is_compressed(const Stream *stream);

// In bytes of the file itself.
int64_t stream_position(const Stream *stream);
int64_t stream_size(const Stream *stream);
