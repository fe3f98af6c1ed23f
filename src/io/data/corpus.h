// Files as one stream of tokens, in documents. They are mapped, so they may be larger than memory.
#pragma once

#include "io/chat/chat.h"
#include "io/data/indexed_dataset.h"
#include "io/data/inputs.h"

typedef struct {
    IndexedDataset tokens;
    int64_t start, first_document; // within the stream
} CorpusFile;

// A raw file, or one of those that a prepared dataset was made from. It has some documents.
typedef struct {
    char *path; // of the raw file or of the dataset
    size_t file;
    bool is_prepared;
    Range documents;
} CorpusInput;

typedef struct {
    const char *path; // the first file's path, which names the corpus in messages
    CorpusFile *files;
    CorpusInput *inputs;
    size_t count, input_count;
    int64_t size, documents;
    const ChatFormat *chat; // if its documents are conversations
} Corpus;

// What needs tokenizing is taken from the cache. Close the corpus whether or not this succeeds.
bool corpus_open(Corpus *corpus, DataContext *context, Inputs inputs, Error *error);
void corpus_close(Corpus *corpus);

void corpus_read(const Corpus *corpus, int64_t first, int64_t count, int32_t *tokens);

// Its tokens in the stream. It may be empty.
Range corpus_document(const Corpus *corpus, int64_t document);

// The document that has that token.
int64_t corpus_document_at(const Corpus *corpus, int64_t place);

// The tokens of an input in the stream, and the number of the input that has a document.
Range corpus_input_tokens(const Corpus *corpus, size_t input);
size_t corpus_input_with(const Corpus *corpus, int64_t document);

// The same for equal tokens in any corpus. Of over 4,096 it covers their number and even samples.
uint64_t corpus_hash(const Corpus *corpus, Range tokens);

// The tokens that were read from that document's file no longer count as this process's memory.
void corpus_release(const Corpus *corpus, int64_t document);
enum { DOCUMENTS_PER_RELEASE = 256 }; // how often a pass over a corpus calls that

// For each token of a conversation, whether it is learned.
const unsigned char *corpus_mask(const Corpus *corpus, int64_t document);

// Iterates over the prefixes of a conversation that end with a reply. `turns` starts empty, and
// each call extends it to the end of the next reply. Returns false if there is no next reply.
bool corpus_next_reply(const Corpus *corpus, int64_t document, Range *turns);

// Changes if the tokens do. Past 64 Mi of them it covers their number and evenly spaced samples.
uint64_t corpus_fingerprint(const Corpus *corpus, DataContext *context);

// Likewise for where the documents end, and for their masks.
uint64_t corpus_document_fingerprint(const Corpus *corpus, DataContext *context);

// Refuses a prepared dataset beside what it was made from, which only their tokens can show.
bool check_no_repeated_dataset(const Corpus *const *corpora, size_t count, DataContext *context,
                               Error *error);
