// PREFIX.moxie.json: what Megatron's two files cannot say about a dataset.
#pragma once

#include <sys/types.h>

#include "base/util.h"

enum { SIDECAR_VERSION = 2 };

// The files of a dataset. Only conversations have a mask: a byte for each token, 1 if it is
// learned.
typedef enum { FILE_BIN, FILE_MASK, FILE_IDX, FILE_SIDECAR, FILE_KINDS } DatasetFile;

extern const char *const DATASET_EXTENSIONS[FILE_KINDS];

char *dataset_file_path(const char *prefix, DatasetFile file); // the caller frees it
bool dataset_file_exists(const char *prefix, DatasetFile file);

typedef struct {
    char *tokenizer; // its name, for messages
    uint64_t tokenizer_fingerprint;
    char *chat;                       // the format's name; NULL for documents
    int64_t empty_documents;          // which were left out
    uint64_t checksums[FILE_SIDECAR]; // XXH3, of the other files
    int64_t *inputs;                  // the documents that each input gave; version 1 lists none
    size_t input_count;
} Sidecar;

// Free it whether or not this succeeds.
bool sidecar_read(Sidecar *sidecar, const char *prefix, Error *error);
bool sidecar_write(const Sidecar *sidecar, const char *prefix, mode_t mode, Error *error);
void sidecar_free(Sidecar *sidecar);
