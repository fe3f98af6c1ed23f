// Files as one stream of tokens, in documents. They are mapped, so they may be larger than memory.
#pragma once

#include "data/token_file.h"
#include "tokenizer/chat.h"

typedef struct {
    TokenFile tokens;
    int64_t start, first_document; // within the stream
} CorpusFile;

typedef struct {
    CorpusFile *files;
    size_t count;
    int64_t size, documents;
    const ChatFormat *chat; // if its documents are conversations
    bool has_fields;        // whether some came from data.field
} Corpus;

// Those items of data.path, with what needs tokenizing taken from the cache. Close the corpus
// whether or not this succeeds.
bool corpus_open(Corpus *corpus, Intake *intake, Stretch items, Error *error);
void corpus_close(Corpus *corpus);

void corpus_read(const Corpus *corpus, int64_t first, int64_t count, int32_t *tokens);

// Its tokens in the stream. It may be empty.
Stretch corpus_document(const Corpus *corpus, int64_t document);

// The document that has that token.
int64_t corpus_document_at(const Corpus *corpus, int64_t place);

// For each token of a conversation, whether it is learned.
const unsigned char *corpus_mask(const Corpus *corpus, int64_t document);

// Changes if the tokens do. Past 64 Mi of them it covers their number and evenly spaced samples.
uint64_t corpus_fingerprint(const Corpus *corpus, Intake *intake);

// Likewise for where the documents end, and for their masks.
uint64_t corpus_document_fingerprint(const Corpus *corpus, Intake *intake);
