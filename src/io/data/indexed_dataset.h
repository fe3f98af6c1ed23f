// Documents of tokens, mapped: a Megatron dataset, or a file whose bytes are its tokens.
#pragma once

#include "io/data/context.h"
#include "io/data/mapping.h"
#include "io/data/sidecar.h"

typedef struct {
    char *path; // for messages
    Mapping maps[FILE_SIDECAR];
    Mapping pin;     // of an entry of the cache; see cache_pin()
    Sidecar sidecar; // all zeros if there is none
    TokenType type;
    int64_t size, documents;
    int64_t largest_id; // 0 if the file was too large to look for it
    int64_t id_limit;
    int64_t
        *first_invalid; // the place of the first id that was read and is not below the limit, or -1
    int64_t sequences, boundaries; // of the index
} IndexedDataset;

// Close it whether or not these succeed. A dataset is checked in full, unless the intake hurries.
bool indexed_open(IndexedDataset *file, DataContext *context, const char *prefix, Error *error);
bool indexed_open_bytes(IndexedDataset *file, const DataContext *context, const char *path,
                        Error *error);
void indexed_close(IndexedDataset *file);

// Against the model's vocabulary.
bool indexed_check_ids(const IndexedDataset *file, const DataContext *context, Error *error);

// An id that is out of range comes as 0, and from then on the check fails.
void indexed_read(const IndexedDataset *file, int64_t first, int64_t count, int32_t *ids);
bool indexed_check_reads(const IndexedDataset *file, Error *error);

// For a `document` up to the number that there are, whose start is the file's size.
int64_t indexed_document_start(const IndexedDataset *file, int64_t document);
