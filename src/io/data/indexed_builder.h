// Writes a Megatron dataset and its sidecar, in constant memory.
#pragma once

#include <xxhash.h>

#include "base/bytes.h"
#include "base/file.h"
#include "io/data/context.h"
#include "io/data/sidecar.h"

// A file that is written from start to end.
typedef struct {
    AtomicFile file;
    Bytes pending;
    int64_t written;
    XXH3_state_t *checksum;
} BufferedFile;

typedef struct {
    const char *prefix;
    BufferedFile files[FILE_SIDECAR], lengths; // the last is scratch
    mode_t mode;
    TokenType type;
    int64_t longest_sequence; // a longer document is several, since a length has 32 bits
    int64_t tokens, sequences, documents;
    int64_t length;      // of the sequence under way
    Bytes continuations; // the sequences (I64) that start no document
} IndexedBuilder;

// Nothing is replaced before builder_finish(). Close it whether or not this succeeds.
bool builder_open(IndexedBuilder *builder, const char *prefix, mode_t mode, int64_t vocab_size,
                  bool has_mask, Error *error);
void builder_close(IndexedBuilder *builder);

// Adds to the document under way. `mask` is read only if there is to be one.
bool builder_add(IndexedBuilder *builder, const int32_t *ids, const char *mask, int64_t count,
                 Error *error);
bool builder_end_document(IndexedBuilder *builder, Error *error);

// Fills in the sidecar's checksums. The .idx appears last, so where there is one the rest is whole.
bool builder_finish(IndexedBuilder *builder, DataContext *context, Sidecar *sidecar, Error *error);
