// Text files as one stream of byte tokens. They are mapped, so they may be larger than memory.
#pragma once

#include "base/util.h"

typedef struct {
    const unsigned char *bytes;
    int64_t start, size; // `start` is within the stream
} CorpusFile;

typedef struct {
    CorpusFile *files;
    size_t count;
    int64_t size;
} Corpus;

// A folder stands for the files in and under it, by name, but for `excluded`. Close the corpus
// whether or not this succeeds. Fails if a byte is not below `vocab_size`.
bool corpus_open(Corpus *corpus, const StringList *paths, const char *excluded, int64_t vocab_size,
                 const Notes *notes, Error *error);
void corpus_close(Corpus *corpus);

void corpus_read(const Corpus *corpus, int64_t first, int64_t count, int32_t *tokens);

// Changes if the text does. Past 64 MiB it covers the length and evenly spaced samples.
uint64_t corpus_fingerprint(const Corpus *corpus);
