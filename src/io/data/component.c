#include "io/data/component.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/text.h"
#include "config/stored_run.h"

bool component_is_deduplicated(const BlendComponent *component, size_t count) {
    enum { MAX_TOKENS_SEARCHED = 1 << 28 }; // tokens of text, over all components
    return component->corpus.chat ||
           (double)component->corpus.size * (double)count <= MAX_TOKENS_SEARCHED;
}

Range component_units(const BlendComponent *component, int64_t document, Range tokens) {
    if (component->corpus.chat)
        return (Range){document, 1};
    const int64_t first = corpus_document(&component->corpus, document).first + tokens.first;
    return range_overlap((Range){first, tokens.count}, (Range){1, component->corpus.size - 1});
}

static void plan_held_out_text(BlendComponent *component, const DataContext *context) {
    const int64_t targets = component->validation.total, seq_len = context->recipe->train.seq_len;
    const bool pads =
        component->is_all_held_out || !data_is_version_1(context) || targets < seq_len;
    component->held_out = pads ? ceil_div(targets, seq_len) : targets / seq_len;
}

static void plan_text(BlendComponent *component, const DataContext *context) {
    const int64_t seq_len = context->recipe->train.seq_len;
    plan_held_out_text(component, context);
    component->wraps = !data_is_version_1(context);
    // The splits count only targets. The token counts add 1 for a text's first token, which is
    // never a target. Under data.version 1, the validation text has such a first token too.
    component->train_tokens = component->training.total + !component->is_all_held_out;
    component->held_out_tokens =
        component->validation.total +
        (component->held_out && (component->is_all_held_out || !component->wraps));
    // Without wraparound, an epoch omits one window, which leaves room for a random start offset.
    component->epoch = component->wraps ? ceil_div(component->training.total, seq_len)
                                        : max_i64(component->training.total / seq_len - 1, 1);
}

static void plan_conversations(BlendComponent *component, DataContext *context) {
    SequencePacking *packing = &component->packing;
    packing_plan(packing, context, &component->training, &component->validation);
    component->train_tokens = packing->training.tokens;
    component->held_out_tokens = packing->held_out.tokens;
    component->epoch = packing->training.sequences;
    component->held_out = packing->held_out.sequences;
}

bool component_plan(BlendComponent *component, DataContext *context, Error *error) {
    const Corpus *corpus = &component->corpus;
    const Range all = corpus->chat ? (Range){0, corpus->documents} : (Range){1, corpus->size - 1};
    if (all.count <= 0)
        return fail_input(error, "%s has only one token, too few to train on", corpus->path);
    if (component->is_all_held_out)
        component->validation = ranges_remainder(all, &component->unused, &(Ranges){0});
    component->isolates_documents = context->recipe->data.isolate_documents;
    component->training = ranges_remainder(all, &component->validation, &component->unused);
    if (corpus->chat)
        plan_conversations(component, context);
    else
        plan_text(component, context);
    if (component->is_all_held_out)
        return true;
    if (context->recipe->data.validation > 0 && !component->has_validation && !component->held_out)
        note(context->notes,
             "nothing of %s is held out, as %s; set data.validation_path to use other files",
             corpus->path,
             component->was_seen ? "model.weights was trained on it"
                                 : "there is too little distinct data");
    return component->epoch ||
           fail_input(error, "all of %s is in the held-out files too, so none is left to train on",
                      corpus->path);
}

void component_replan_held_out(BlendComponent *component, DataContext *context) {
    ranges_free(&component->training);
    component->packing.splits_long = true;
    component->packing.seq_len = context->recipe->train.seq_len;
    if (component->corpus.chat)
        plan_conversations(component, context);
    else
        plan_held_out_text(component, context);
}

void component_close(BlendComponent *component) {
    ranges_free(&component->training);
    ranges_free(&component->validation);
    ranges_free(&component->unused);
    packing_close(&component->packing);
    corpus_close(&component->corpus);
}

// Restarts positions at each document, and masks the loss of predicting its first token.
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

// `window` is a range of indices into the target tokens of `split`.
static void fetch_window(const BlendComponent *component, const Ranges *split, Range window,
                         const Batch *out) {
    for (int64_t i = 0; i < window.count; i++)
        out->positions[i] = (int32_t)i;
    for (int64_t at = 0; at < window.count;) {
        const Range run =
            ranges_contiguous(split, (window.first + at) % split->total, window.count - at);
        corpus_read(&component->corpus, run.first - 1, run.count, out->ids + at);
        corpus_read(&component->corpus, run.first, run.count, out->targets + at);
        if (component->isolates_documents)
            isolate_documents(&component->corpus, (Range){run.first - 1, run.count},
                              out->targets + at, out->positions + at);
        if (component->masked && split == &component->training)
            excerpts_mask(component->masked, &component->corpus, run, out->targets + at);
        at += run.count;
    }
    pad_sequence(out, window.count);
}

void component_fetch_training(const BlendComponent *component, int64_t index, const Batch *out) {
    const uint64_t epoch_key = random_bits(component->key, (uint64_t)(index / component->epoch));
    if (component->corpus.chat) {
        packing_fetch_training(&component->packing, epoch_key, index % component->epoch, out);
        return;
    }
    const int64_t targets = component->training.total, count = min_i64(out->seq_len, targets),
                  offsets = component->wraps ? targets - count + 1
                                             : targets + 1 - component->epoch * count;
    const int64_t offset = (int64_t)(random_mix(epoch_key) % (uint64_t)offsets);
    const int64_t window = (int64_t)random_permute(epoch_key, (uint64_t)(index % component->epoch),
                                                   (uint64_t)component->epoch);
    fetch_window(component, &component->training, (Range){offset + window * count, count}, out);
}

void component_fetch_held_out(const BlendComponent *component, int64_t index, const Batch *out) {
    const int64_t first = index * out->seq_len;
    if (component->corpus.chat)
        packing_fetch_held_out(&component->packing, index, out);
    else
        fetch_window(component, &component->validation,
                     (Range){first, min_i64(out->seq_len, component->validation.total - first)},
                     out);
}

uint64_t component_fingerprint(const BlendComponent *component, DataContext *context) {
    uint64_t hash = corpus_fingerprint(&component->corpus, context);
    if (component->corpus.chat || component->isolates_documents)
        hash = random_bits(hash, corpus_document_fingerprint(&component->corpus, context));
    return data_is_version_1(context)
               ? hash
               : ranges_hash(&component->unused, ranges_hash(&component->validation, hash));
}

enum { SEQ_LEN_MULTIPLE = 64, MIN_SEQ_LEN = 256, MAX_SEQ_LEN = 1 << 24 };

// Returns the length of a conversation, or 0 if it has no reply to train on.
static int64_t length_with_reply(const Corpus *corpus, DataContext *context, int64_t document) {
    return packing_length(&(SequencePacking){corpus, .splits_long = true}, context, document);
}

// Returns the longest conversation length, ignoring outliers. To find outliers, this sets aside the
// longest 0.5% of conversations (at least one, but at most max_dropped()). An outlier is over twice
// as long as any conversation that remains.
static int64_t longest_usual(const Corpus *corpus, DataContext *context, int64_t limit) {
    enum { NEVER_AN_OUTLIER = 1024 };
    // The histogram's last bin is for lengths above `limit`.
    const int64_t last = limit / SEQ_LEN_MULTIPLE + 1;
    int64_t *counts = allocate((size_t)last + 1, sizeof *counts);
    for (int64_t d = 0; d < corpus->documents; d++)
        counts[min_i64(ceil_div(length_with_reply(corpus, context, d), SEQ_LEN_MULTIPLE), last)]++;
    const int64_t all = corpus->documents - counts[0];
    int64_t usual = last, outliers = min_i64(max_dropped(all), max_i64(all / 200, 1));
    while (usual > 0 && counts[usual] <= outliers)
        outliers -= counts[usual--];
    int64_t longest = min_i64(max_i64(2 * usual, NEVER_AN_OUTLIER / SEQ_LEN_MULTIPLE), last);
    if (longest == last && usual < last) // the last bin holds only outliers
        longest--;
    while (longest > 0 && !counts[longest])
        longest--;
    free(counts);
    return longest * SEQ_LEN_MULTIPLE;
}

// Returns a sequence length that fits all conversations except outliers. If most conversations in
// one input file are too long for that, the length grows to fit that whole file.
static int64_t fit_conversations(const Corpus *corpus, DataContext *context, int64_t limit) {
    int64_t length = max_i64(longest_usual(corpus, context, limit), MIN_SEQ_LEN);
    for (size_t i = 0; corpus->input_count > 1 && i < corpus->input_count; i++) {
        const Range documents = corpus->inputs[i].documents;
        int64_t count = 0, too_long = 0, longest = 0;
        for (int64_t d = documents.first; d < range_end(documents); d++) {
            const int64_t own = length_with_reply(corpus, context, d);
            count += own > 0;
            too_long += own > length;
            longest = max_i64(longest, own);
        }
        length = 2 * too_long > count ? round_up(longest, SEQ_LEN_MULTIPLE) : length;
    }
    return length;
}

// Returns the token-weighted median document length, capped so that there are enough samples.
static int64_t fit_text(const Corpus *corpus, const Recipe *recipe) {
    enum { SAMPLES = 63, LONGEST_FOR_TEXT = 2048, MIN_SEQUENCES = 64 };
    if (!recipe->model_weights)
        return MIN_SEQ_LEN;
    double lengths[SAMPLES];
    for (int64_t i = 0; i < SAMPLES; i++) {
        const Range range = split_range(corpus->size, SAMPLES, i);
        const int64_t document = corpus_document_at(corpus, range.first + range.count / 2);
        lengths[i] = (double)corpus_document(corpus, document).count;
    }
    const int64_t trained = trained_seq_len(recipe->model_weights),
                  limit =
                      min_i64(trained ? trained : LONGEST_FOR_TEXT, corpus->size / MIN_SEQUENCES);
    return min_i64(round_up((int64_t)median_of(lengths, SAMPLES), SEQ_LEN_MULTIPLE),
                   limit / SEQ_LEN_MULTIPLE * SEQ_LEN_MULTIPLE);
}

int64_t trained_seq_len(const char *weights) {
    char *text = folder_is_run(weights) ? stored_run_value(weights, "train.seq_len") : NULL;
    int64_t seq_len;
    const bool is_valid = text && text_to_integer(text, &seq_len);
    free(text);
    return is_valid && seq_len > 0 && seq_len <= INT32_MAX ? seq_len : 0;
}

int64_t choose_seq_len(const BlendComponent *components, size_t count, DataContext *context) {
    const int64_t max_positions =
                      min_i64(context->recipe->model.max_position_embeddings, MAX_SEQ_LEN),
                  limit = max_positions < SEQ_LEN_MULTIPLE
                              ? max_positions
                              : max_positions / SEQ_LEN_MULTIPLE * SEQ_LEN_MULTIPLE;
    int64_t length = MIN_SEQ_LEN;
    for (const BlendComponent *component = components; component < components + count; component++)
        length = max_i64(length, component->corpus.chat
                                     ? fit_conversations(&component->corpus, context, limit)
                                     : fit_text(&component->corpus, context->recipe));
    return min_i64(length, limit);
}
