// Tokenizes text and JSON Lines into a dataset, on train.threads threads. The result, and the fault
// that is reported, are the same for any number of them.
#pragma once

#include "data/inputs.h"
#include "data/token_file.h"

// Opens the cache's dataset for these inputs, having made it if no one has. Close the file whether
// or not this succeeds.
bool prepare_cached(TokenFile *file, Intake *intake, Inputs inputs, Error *error);

typedef struct {
    int64_t documents, tokens;
    bool has_conversations;
} Prepared;

// All of data.path, into the dataset at `prefix`. It replaces only one that Moxie made.
bool prepare_to(const char *prefix, Intake *intake, Prepared *prepared, Error *error);

// Of a dataset that `path` led to.
void note_empty_documents(const Intake *intake, const char *path, int64_t count);
