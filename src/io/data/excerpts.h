// An index of excerpts (token ranges within documents). It is keyed by document content, so that an
// excerpt can also be found in a duplicate of its document.
#pragma once

#include "io/data/corpus.h"

typedef struct {
    int64_t length; // the document's length
    uint64_t hash;  // the document's hash
    Range tokens;   // relative to the start of the document
    size_t number;  // the excerpt's index in the order of insertion
} Excerpt;

// A zeroed struct is an empty index.
typedef struct {
    Excerpt *items;
    size_t count;
} Excerpts;

// `document` is the document's token range in the corpus. Sort the index before searching it.
void excerpts_add(Excerpts *excerpts, const Corpus *corpus, Range document, Range tokens);
void excerpts_sort(Excerpts *excerpts);
void excerpts_free(Excerpts *excerpts);

// Returns the range of `items` whose documents have the same content as `document`. The tokens are
// read only if some excerpt's document has the same length.
Range excerpts_find(const Excerpts *excerpts, const Corpus *corpus, Range document);

// Sets `targets[i]` to NO_TARGET if corpus position `tokens.first + i` is in a copy of an excerpt.
void excerpts_mask(const Excerpts *excerpts, const Corpus *corpus, Range tokens, int32_t *targets);
