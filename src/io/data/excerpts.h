// Pieces of documents, by the content of the document, so that they can be found in any copy of it.
#pragma once

#include "io/data/corpus.h"

typedef struct {
    int64_t length; // of the document
    uint64_t hash;  // likewise
    Range tokens;   // within the document
    size_t number;  // among the excerpts, as they were added
} Excerpt;

// All zeros is none.
typedef struct {
    Excerpt *items;
    size_t count;
} Excerpts;

// `document` is its tokens in the corpus. Excerpts can be found once they are sorted.
void excerpts_add(Excerpts *excerpts, const Corpus *corpus, Range document, Range tokens);
void excerpts_sort(Excerpts *excerpts);
void excerpts_free(Excerpts *excerpts);

// Those of the documents that equal this one, as a range of `items`. It reads the document only if
// some have its length.
Range excerpts_find(const Excerpts *excerpts, const Corpus *corpus, Range document);

// `targets` are those tokens of the corpus. Each that is in a copy of an excerpt becomes NO_TARGET.
void excerpts_mask(const Excerpts *excerpts, const Corpus *corpus, Range tokens, int32_t *targets);
