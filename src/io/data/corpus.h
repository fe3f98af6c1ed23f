// Concatenates memory-mapped files into one token stream that is divided into documents.
#pragma once

#include "io/chat/chat.h"
#include "io/data/indexed_dataset.h"
#include "io/data/inputs.h"

typedef struct {
    IndexedDataset tokens;
    int64_t start, first_document; // its first token and first document in the corpus
} CorpusFile;

// The documents (at least one) of one raw file, which may have been prepared as an indexed dataset.
typedef struct {
    char *path;       // the raw file's path, or the indexed dataset's prefix
    size_t file;      // an index into Corpus.files
    bool is_prepared; // the user gave an indexed dataset, not the raw file
    Range documents;
    RowFormat format;
} CorpusInput;

typedef struct {
    const char *path; // the first file's path, which names the corpus in messages
    CorpusFile *files;
    CorpusInput *inputs;
    size_t count, input_count;
    int64_t size, documents;
    ChatFormat *chat; // NULL unless the documents are conversations
} Corpus;

// Raw files are tokenized through the cache. Close the corpus even after a failure.
bool corpus_open(Corpus *corpus, DataContext *context, Inputs inputs, Error *error);
void corpus_close(Corpus *corpus);

void corpus_read(const Corpus *corpus, int64_t first, int64_t count, int32_t *tokens);

// Returns a document's range of tokens in the corpus, which may be empty.
Range corpus_document(const Corpus *corpus, int64_t document);

// Returns the index of the document that contains the token at `position`.
int64_t corpus_document_at(const Corpus *corpus, int64_t position);

// These map an input to its range of tokens, and a document to the index of its input.
Range corpus_input_tokens(const Corpus *corpus, size_t input);
size_t corpus_input_with(const Corpus *corpus, int64_t document);

// Hashes tokens by content. Beyond 4,096 tokens, only the count and four blocks are hashed.
uint64_t corpus_hash(const Corpus *corpus, Range tokens);

// A scan calls this for each document. Whenever the scan has moved a few megabytes, it drops the
// mapped pages of the document's file from this process's resident memory.
void corpus_release(const Corpus *corpus, DataContext *context, int64_t document);

// Returns a conversation's loss mask: one byte per token, which is 1 if the token is a target.
const unsigned char *corpus_mask(const Corpus *corpus, int64_t document);

// Whether a document is a further sample of the same conversation as the document before it.
bool corpus_continues(const Corpus *corpus, int64_t document);

// Iterates over the prefixes of a conversation that end with a reply. `turns` starts empty, and
// each call extends it to the end of the next reply. Returns false if there is no next reply.
bool corpus_next_reply(const Corpus *corpus, int64_t document, Range *turns);

// Hashes the tokens. Beyond 64 Mi tokens, only the count and evenly spaced blocks are hashed.
uint64_t corpus_fingerprint(const Corpus *corpus, DataContext *context);

// Hashes the boundaries and loss masks of up to 65,536 evenly spaced documents.
uint64_t corpus_document_fingerprint(const Corpus *corpus, DataContext *context);

// Fails if an indexed dataset has the same tokens as another input, such as its source file, or if
// two files hold the same rows in different formats.
bool check_no_repeated_dataset(const Corpus *const *corpora, size_t count, DataContext *context,
                               Error *error);
