// Gives arbitrary bytes to each of Moxie's readers, for libFuzzer and for the test of its findings.
//
// An input is a bundle of files. A line ">>> PATH" begins each, and what comes before the first is
// the reader's `file`.
#pragma once

#include "base/util.h"

typedef struct {
    const char *name, *file;
    bool (*read)(Error *error); // from the working folder, as far as a command would
} Reader;

extern const Reader READERS[]; // ends with a NULL name

// A line of JSON Lines in each shipped template, and a template on some conversations.
bool read_chat(Error *error);
bool read_template(Error *error);

// Unpacks the bundle in a new folder within the working one, reads it, and removes it. Returns
// whether it was accepted. It aborts if a refusal has no reason.
bool reader_try(const Reader *reader, const uint8_t *bundle, size_t size, Error *error);

// Repairs a file's lengths and checksums, so that a mutation gets past their validation.
void repair_checksums(const char *path);
