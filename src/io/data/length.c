#include "io/data/length.h"

#include <stdlib.h>

#include "config/stored_run.h"

enum { MULTIPLE = 64, SHORTEST = 256, LONGEST = 1 << 24 };

// The length of a conversation that has a reply, or 0.
static int64_t length_with_reply(const Corpus *corpus, DataContext *data_context,
                                 int64_t document) {
    return packing_length(&(Packing){.divides = true}, corpus, data_context, document);
}

// The longest conversation that is no outlier. One in 200 may be outliers, or one alone if that is
// few enough to drop, and only those that are over twice as long as all the others.
static int64_t longest_usual(const Corpus *corpus, DataContext *data_context, int64_t most) {
    enum { NEVER_AN_OUTLIER = 1024 };
    const int64_t last = most / MULTIPLE + 1; // which counts all that are longer than `most`
    int64_t *counts = allocate((size_t)last + 1, sizeof *counts);
    for (int64_t d = 0; d < corpus->documents; d++)
        counts[min_i64(ceil_div(length_with_reply(corpus, data_context, d), MULTIPLE), last)]++;
    const int64_t all = corpus->documents - counts[0];
    int64_t usual = last, outliers = min_i64(most_dropped(all), max_i64(all / 200, 1));
    while (usual > 0 && counts[usual] <= outliers)
        outliers -= counts[usual--];
    int64_t longest = min_i64(max_i64(2 * usual, NEVER_AN_OUTLIER / MULTIPLE), last);
    if (longest == last && usual < last) // a longer sequence would not hold these either
        longest--;
    while (longest > 0 && !counts[longest])
        longest--;
    free(counts);
    return longest * MULTIPLE;
}

// The conversations of an input that are mostly long are no outliers, however few they are.
static int64_t fit_conversations(const Corpus *corpus, DataContext *data_context, int64_t most) {
    int64_t length = max_i64(longest_usual(corpus, data_context, most), SHORTEST);
    for (size_t i = 0; corpus->input_count > 1 && i < corpus->input_count; i++) {
        const Range documents = corpus->inputs[i].documents;
        int64_t count = 0, too_long = 0, longest = 0;
        for (int64_t d = documents.first; d < range_end(documents); d++) {
            const int64_t own = length_with_reply(corpus, data_context, d);
            count += own > 0;
            too_long += own > length;
            longest = max_i64(longest, own);
        }
        length = 2 * too_long > count ? round_up(longest, MULTIPLE) : length;
    }
    return length;
}

// The length of the document that the median token is in, if the text has enough such sequences.
static int64_t fit_text(const Corpus *corpus, const Recipe *recipe) {
    enum { SAMPLES = 63, LONGEST_FOR_TEXT = 2048, MIN_SEQUENCES = 64 };
    if (!recipe->model_weights)
        return SHORTEST;
    double lengths[SAMPLES];
    for (int64_t i = 0; i < SAMPLES; i++) {
        const Range range = share_of(corpus->size, SAMPLES, i);
        const int64_t document = corpus_document_at(corpus, range.first + range.count / 2);
        lengths[i] = (double)corpus_document(corpus, document).count;
    }
    const int64_t trained = trained_seq_len(recipe->model_weights),
                  most =
                      min_i64(trained ? trained : LONGEST_FOR_TEXT, corpus->size / MIN_SEQUENCES);
    return min_i64(round_up((int64_t)median_of(lengths, SAMPLES), MULTIPLE),
                   most / MULTIPLE * MULTIPLE);
}

int64_t trained_seq_len(const char *weights) {
    Entries stored = {0};
    const bool is_run =
        folder_is_run(weights) && stored_run_read(&stored, weights, SOURCE_RECIPE, &(Error){0});
    const int64_t seq_len = is_run ? stored_integer(&stored, "train.seq_len", 0) : 0;
    entries_free(&stored);
    return seq_len > 0 && seq_len <= INT32_MAX ? seq_len : 0;
}

int64_t choose_seq_len(const Part *parts, size_t count, DataContext *data_context) {
    const int64_t context = min_i64(data_context->recipe->model.max_position_embeddings, LONGEST),
                  most = context < MULTIPLE ? context : context / MULTIPLE * MULTIPLE;
    int64_t length = SHORTEST;
    for (const Part *part = parts; part < parts + count; part++)
        length =
            max_i64(length, part->corpus.chat ? fit_conversations(&part->corpus, data_context, most)
                                              : fit_text(&part->corpus, data_context->recipe));
    return min_i64(length, most);
}
