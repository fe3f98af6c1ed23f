#include "io/data/part.h"

#include <stdlib.h>

#include "base/random.h"
#include "config/stored_run.h"

bool part_is_searched(const Part *part, size_t count) {
    enum { MAX_TOKENS_SEARCHED = 1 << 28 }; // of text, over all parts
    return part->corpus.chat || (double)part->corpus.size * (double)count <= MAX_TOKENS_SEARCHED;
}

Range part_units(const Part *part, int64_t document, Range tokens) {
    if (part->corpus.chat)
        return (Range){document, 1};
    const int64_t first = corpus_document(&part->corpus, document).first + tokens.first;
    return range_overlap((Range){first, tokens.count}, (Range){1, part->corpus.size - 1});
}

static void plan_held_out_text(Part *part, const DataContext *data_context) {
    const int64_t targets = part->validation.total, seq_len = data_context->recipe->train.seq_len;
    const bool pads = part->is_whole || !data_is_version_1(data_context) || targets < seq_len;
    part->held_out = pads ? ceil_div(targets, seq_len) : targets / seq_len;
}

static void plan_text(Part *part, const DataContext *data_context) {
    const int64_t seq_len = data_context->recipe->train.seq_len;
    plan_held_out_text(part, data_context);
    // The first token of a text is no target, but it counts among that text's tokens.
    part->wraps = !data_is_version_1(data_context);
    part->train_tokens = part->training.total + !part->is_whole;
    part->held_out_tokens =
        part->validation.total + (part->is_whole || (!part->wraps && part->held_out));
    // Without wrapping, one window fewer than would fit leaves room to shift them by any offset.
    part->epoch = part->wraps ? ceil_div(part->training.total, seq_len)
                              : max_i64(part->training.total / seq_len - 1, 1);
}

static void plan_conversations(Part *part, DataContext *data_context) {
    Packing *packing = &part->packing;
    packing_plan(packing, &part->corpus, data_context, &part->training, &part->validation);
    part->train_tokens = packing->training.tokens;
    part->held_out_tokens = packing->held_out.tokens;
    part->epoch = packing->training.sequences;
    part->held_out = packing->held_out.sequences;
}

bool part_plan(Part *part, DataContext *data_context, Error *error) {
    const Corpus *corpus = &part->corpus;
    const char *path = corpus->files->tokens.path;
    const Range all = corpus->chat ? (Range){0, corpus->documents} : (Range){1, corpus->size - 1};
    if (all.count <= 0)
        return fail_input(error, "%s has one token, and none to predict", path);
    if (part->is_whole)
        part->validation = ranges_remainder(all, &part->unused, &(Ranges){0});
    part->isolates = data_context->recipe->data.isolate_documents;
    part->training = ranges_remainder(all, &part->validation, &part->unused);
    if (corpus->chat)
        plan_conversations(part, data_context);
    else
        plan_text(part, data_context);
    if (part->is_whole)
        return true;
    if (data_context->recipe->data.validation > 0 && !part->has_validation && !part->held_out)
        note(data_context->notes,
             "nothing of %s is held out, as %s; data.validation_path can name files for that", path,
             part->was_seen ? "model.weights was trained on it"
                            : "there is too little that differs to spare any");
    return part->epoch ||
           fail_input(error, "all of %s is in the held-out files too, so none is left to train on",
                      path);
}

void part_replan_held_out(Part *part, DataContext *data_context) {
    ranges_free(&part->training);
    part->packing.divides = true;
    if (part->corpus.chat)
        plan_conversations(part, data_context);
    else
        plan_held_out_text(part, data_context);
}

void part_close(Part *part) {
    ranges_free(&part->training);
    ranges_free(&part->validation);
    ranges_free(&part->unused);
    packing_close(&part->packing);
    corpus_close(&part->corpus);
}

// As in a batch file, a document's first token is never a target.
static void isolate_documents(const Corpus *corpus, Range inputs, int32_t *targets,
                              int32_t *positions) {
    for (int64_t at = 0; at < inputs.count;) {
        const int64_t document = corpus_document_at(corpus, inputs.first + at),
                      end = range_end(corpus_document(corpus, document)) - inputs.first;
        for (int32_t position = 0; at < min_i64(end, inputs.count); at++)
            positions[at] = position++;
        if (end <= inputs.count)
            targets[end - 1] = NO_TARGET;
    }
}

// The window's targets are those of one side, by their index there.
static void fetch_window(const Part *part, const Ranges *side, Range window, const Batch *out) {
    for (int64_t i = 0; i < window.count; i++)
        out->positions[i] = (int32_t)i;
    for (int64_t at = 0; at < window.count;) {
        const Range run = ranges_run(side, (window.first + at) % side->total, window.count - at);
        corpus_read(&part->corpus, run.first - 1, run.count, out->ids + at);
        corpus_read(&part->corpus, run.first, run.count, out->targets + at);
        if (part->isolates)
            isolate_documents(&part->corpus, (Range){run.first - 1, run.count}, out->targets + at,
                              out->positions + at);
        if (part->masked && side == &part->training)
            excerpts_mask(part->masked, &part->corpus, run, out->targets + at);
        at += run.count;
    }
    pad_sequence(out, window.count);
}

void part_fetch_training(const Part *part, int64_t index, const Batch *out) {
    const uint64_t epoch_key = random_bits(part->key, (uint64_t)(index / part->epoch));
    if (part->corpus.chat) {
        packing_fetch_training(&part->packing, &part->corpus, epoch_key, index % part->epoch, out);
        return;
    }
    const int64_t targets = part->training.total, count = min_i64(out->seq_len, targets),
                  offsets = part->wraps ? targets - count + 1 : targets + 1 - part->epoch * count;
    const int64_t offset = (int64_t)(random_mix(epoch_key) % (uint64_t)offsets);
    const int64_t window =
        (int64_t)random_permute(epoch_key, (uint64_t)(index % part->epoch), (uint64_t)part->epoch);
    fetch_window(part, &part->training, (Range){offset + window * count, count}, out);
}

void part_fetch_held_out(const Part *part, int64_t index, const Batch *out) {
    const int64_t first = index * out->seq_len;
    if (part->corpus.chat)
        packing_fetch_held_out(&part->packing, &part->corpus, index, out);
    else
        fetch_window(part, &part->validation,
                     (Range){first, min_i64(out->seq_len, part->validation.total - first)}, out);
}

uint64_t part_fingerprint(const Part *part, DataContext *data_context) {
    uint64_t hash = corpus_fingerprint(&part->corpus, data_context);
    if (part->corpus.chat || part->isolates)
        hash = random_bits(hash, corpus_document_fingerprint(&part->corpus, data_context));
    return data_is_version_1(data_context)
               ? hash
               : ranges_hash(&part->unused, ranges_hash(&part->validation, hash));
}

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
