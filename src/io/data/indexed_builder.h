// Writes a Megatron indexed dataset (.bin and .idx) and its sidecar, in constant memory.
#pragma once

#include <xxhash.h>

#include "base/bytes.h"
#include "base/file.h"
#include "io/data/context.h"
#include "io/data/indexed_files.h"

// A file that is written sequentially, with a buffer and a running checksum.
typedef struct {
    AtomicFile file;
    Bytes pending;
    int64_t written;
    XXH3_state_t *checksum;
} BufferedFile;

typedef struct {
    const char *prefix;
    BufferedFile files[FILE_SIDECAR], lengths; // `lengths` is a temporary file
    mode_t mode;
    TokenType type;
    int64_t longest_sequence; // lengths are 32-bit, so a longer document spans several sequences
    int64_t tokens, sequences, documents;
    int64_t length;      // the tokens in the current sequence
    Bytes continuations; // int64 indices of the sequences that continue a document
} IndexedBuilder;

// No existing file is replaced before builder_finish(). Close the builder even after a failure.
bool builder_open(IndexedBuilder *builder, const char *prefix, mode_t mode, int64_t vocab_size,
                  bool has_mask, Error *error);
void builder_close(IndexedBuilder *builder);

// Appends tokens to the current document. `mask` is read only if the dataset has a loss mask.
bool builder_add(IndexedBuilder *builder, const int32_t *ids, const char *mask, int64_t count,
                 Error *error);
bool builder_end_document(IndexedBuilder *builder, Error *error);

// Fills in the sidecar's checksums and commits the files. The .idx comes last and marks completion.
bool builder_finish(IndexedBuilder *builder, DataContext *context, Sidecar *sidecar, Error *error);
