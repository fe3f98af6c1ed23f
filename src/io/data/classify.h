// What a raw file holds, by its name and by how it begins.
#pragma once

#include "io/data/context.h"
#include "io/data/file_names.h"

typedef enum { INPUT_TEXT, INPUT_DOCUMENTS, INPUT_CONVERSATIONS, INPUT_PREPARED } InputKind;

typedef struct {
    char *path; // of a prepared dataset, its prefix
    InputKind kind;
    DataSplit split;
    size_t item; // of the setting that names it
    bool in_folder, is_compressed, is_skipped;
    bool is_encoded; // as UTF-16 or with a byte-order mark, which even the tokenizer of bytes drops
    bool is_short;   // so `head_hash` covers all of it
    uint64_t head_hash; // of the start of its content
    int64_t size;
} InputFile;

// Fills in the input, whose path is set. Refuses a file that Moxie cannot read as what it is.
bool input_classify(const DataContext *context, InputFile *input, Error *error);
