#include "io/data/excerpts.h"

#include <stdlib.h>

#include "base/batch.h"

void excerpts_add(Excerpts *excerpts, const Corpus *corpus, Range document, Range tokens) {
    excerpts->items = grow(excerpts->items, excerpts->count, sizeof *excerpts->items);
    excerpts->items[excerpts->count] =
        (Excerpt){document.count, corpus_hash(corpus, document), tokens, excerpts->count};
    excerpts->count++;
}

static int compare_excerpts(const void *first, const void *second) {
    const Excerpt *a = first, *b = second;
    return a->length != b->length ? (a->length > b->length) - (a->length < b->length)
           : a->hash != b->hash   ? (a->hash > b->hash) - (a->hash < b->hash)
                                  : (a->number > b->number) - (a->number < b->number);
}

void excerpts_sort(Excerpts *excerpts) {
    if (excerpts->count)
        qsort(excerpts->items, excerpts->count, sizeof *excerpts->items, compare_excerpts);
}

void excerpts_free(Excerpts *excerpts) {
    free(excerpts->items);
    *excerpts = (Excerpts){0};
}

static size_t count_below(const Excerpts *excerpts, Excerpt bound) {
    size_t low = 0, high = excerpts->count;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if (compare_excerpts(&excerpts->items[middle], &bound) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

Range excerpts_find(const Excerpts *excerpts, const Corpus *corpus, Range document) {
    const size_t shorter = count_below(excerpts, (Excerpt){document.count});
    if (shorter == excerpts->count || excerpts->items[shorter].length != document.count)
        return (Range){0};
    const uint64_t hash = corpus_hash(corpus, document);
    const size_t first = count_below(excerpts, (Excerpt){document.count, hash}),
                 end = count_below(excerpts, (Excerpt){document.count, hash, .number = SIZE_MAX});
    return (Range){(int64_t)first, (int64_t)(end - first)};
}

void excerpts_mask(const Excerpts *excerpts, const Corpus *corpus, Range tokens, int32_t *targets) {
    for (int64_t at = tokens.first; at < range_end(tokens);) {
        const Range document = corpus_document(corpus, corpus_document_at(corpus, at)),
                    found = excerpts_find(excerpts, corpus, document);
        for (int64_t i = found.first; i < range_end(found); i++) {
            const Range own = excerpts->items[i].tokens,
                        met = range_overlap(tokens, (Range){document.first + own.first, own.count});
            for (int64_t t = met.first; t < range_end(met); t++)
                targets[t - tokens.first] = NO_TARGET;
        }
        at = range_end(document);
    }
}
