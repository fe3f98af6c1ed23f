// Decides from a file's name and first bytes whether it holds text, documents or conversations.
#pragma once

#include "io/data/context.h"
#include "io/data/file_names.h"
#include "io/data/rows.h"

typedef enum { INPUT_TEXT, INPUT_DOCUMENTS, INPUT_CONVERSATIONS, INPUT_PREPARED } InputKind;

typedef struct {
    char *path; // for an indexed dataset, its prefix
    InputKind kind;
    DataSplit split;
    bool is_declared; // a dataset card gave the split, so the file's name does not
    size_t item;      // the index of the item in data.path that names the file
    // `in_folder`: found by listing a folder. `is_skipped`: inputs_remove_skipped() will drop it.
    bool in_folder, is_compressed, is_skipped;
    bool is_encoded;    // the file is UTF-16 or has a byte-order mark, so it must be decoded
    bool is_short;      // `head_hash` covers the whole file
    uint64_t head_hash; // a hash of the first bytes of the content
    int64_t size;
    RowFormat format; // of documents or conversations
} InputFile;

// Fills in the other fields of `input` from its `path`. Fails if the format is not supported. If a
// file that was found in a folder is a table with no rows, it is marked as skipped.
bool input_classify(const DataContext *context, InputFile *input, Error *error);
