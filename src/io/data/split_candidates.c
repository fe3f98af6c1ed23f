#include "io/data/split_candidates.h"

#include <math.h>
#include <stdlib.h>

#include "base/text.h"

// The limit on validation tokens, summed over all components. Every rank reads them at start-up.
enum { MAX_TOKENS = 1 << 24 };

// Text is held out in evenly spaced pieces of about LONG_PIECE tokens. If that gives fewer than
// MIN_PIECES, shorter pieces are used. MIN_PIECES is prime so that, in a text that repeats one
// document, the pieces do not all cover the same passage.
enum { LONG_PIECE = 8192, MIN_PIECES = 17, MIN_PIECE = 64 };

static void candidates_append(SplitCandidates *candidates, SplitCandidate candidate) {
    candidates->items = grow(candidates->items, candidates->count, sizeof *candidates->items);
    candidates->items[candidates->count++] = candidate;
}

int64_t *held_out_limits(const BlendComponent *component, DataContext *context) {
    const Corpus *corpus = &component->corpus;
    const double limit = (1 + context->recipe->data.validation) / 2;
    int64_t *limits = allocate(corpus->input_count, sizeof *limits);
    for (size_t i = 0; i < corpus->input_count; i++) {
        const Range documents = corpus->inputs[i].documents;
        int64_t size = corpus->chat ? 0 : corpus_input_tokens(corpus, i).count - 1;
        for (int64_t d = documents.first; corpus->chat && d < range_end(documents); d++)
            size += packing_length(&component->packing, context, d) && !corpus_continues(corpus, d);
        limits[i] = (int64_t)(limit * (double)size);
        data_report_progress(context, "splitting", corpus->inputs[i].path, 0, 0);
    }
    return limits;
}

typedef struct {
    SplitCandidates *candidates;
    const Corpus *corpus;
    const SequencePacking *packing;
    size_t index;
    DataContext *context;
    int64_t *limits;
} CandidatePicker;

static void take_conversation(const CandidatePicker *c, int64_t document) {
    int64_t *limit = &c->limits[corpus_input_with(c->corpus, document)];
    if (*limit > 0) {
        --*limit;
        candidates_append(
            c->candidates,
            (SplitCandidate){c->index, document, {0, corpus_document(c->corpus, document).count}});
    }
}

// Selects each conversation whose hash, scaled to [0, 1), is below `share`. Adding, removing or
// moving rows thus changes no other row's split. If none is selected, although the expected number
// rounds to 1 or more, this selects the conversation with the lowest hash.
static void choose_conversations(const CandidatePicker *c, double share, Range documents) {
    int64_t lowest_at = 0;
    double lowest = INFINITY;
    for (int64_t d = documents.first; d < range_end(documents); d++) {
        if (!packing_length(c->packing, c->context, d) || corpus_continues(c->corpus, d))
            continue;
        const double draw = 0x1p-64 * (double)corpus_hash(c->corpus, corpus_document(c->corpus, d));
        if (draw < share)
            take_conversation(c, d);
        lowest_at = draw < lowest ? d : lowest_at;
        lowest = fmin(lowest, draw);
    }
    if (isfinite(lowest) && lowest >= share && llround(share * (double)documents.count) > 0)
        take_conversation(c, lowest_at);
}

// Holds out nothing from small input files, unless they total a quarter of the corpus or more.
static void exempt_small_inputs(const CandidatePicker *c, int64_t piece) {
    int64_t in_small = 0, in_all = 0;
    for (size_t i = 0; i < c->corpus->input_count; i++) {
        in_small += c->limits[i] < 2 * piece ? c->limits[i] : 0;
        in_all += c->limits[i];
    }
    for (size_t i = 0; 4 * in_small < in_all && i < c->corpus->input_count; i++)
        c->limits[i] = c->limits[i] < 2 * piece ? 0 : c->limits[i];
}

// Proposes up to `*remaining` tokens at position `at`, and returns the next position. A document of
// at most `longest_whole` tokens is taken whole or not at all, unless it is a whole input file.
static int64_t take_text(const CandidatePicker *c, int64_t at, int64_t longest_whole,
                         int64_t *remaining) {
    const int64_t number = corpus_document_at(c->corpus, at);
    const size_t input = corpus_input_with(c->corpus, number);
    const Range document = corpus_document(c->corpus, number);
    int64_t *limit = &c->limits[input];
    const bool is_whole =
        document.count <= longest_whole && c->corpus->inputs[input].documents.count > 1;
    if (!*limit)
        return max_i64(range_end(document), range_end(corpus_input_tokens(c->corpus, input)));
    if (is_whole && (at > document.first || document.count > *limit))
        return range_end(document);
    const int64_t count =
        is_whole ? document.count : min_i64(min_i64(*remaining, *limit), range_end(document) - at);
    candidates_append(c->candidates,
                      (SplitCandidate){c->index, number, {at - document.first, count}});
    *limit -= count;
    *remaining -= count;
    return at + count;
}

// Cuts `tokens` into equal ranges, and takes one piece from the middle of each.
static void choose_text(const CandidatePicker *c, double share, Range tokens) {
    const int64_t wanted = llround(share * (double)tokens.count),
                  pieces = max_i64(max_i64(wanted / LONG_PIECE, 1),
                                   min_i64(wanted / MIN_PIECE, MIN_PIECES));
    for (int64_t piece_index = 0, at = 1, remaining = 0; piece_index < pieces; piece_index++) {
        const Range range = split_range(tokens.count, pieces, piece_index);
        const int64_t piece = split_range(wanted, pieces, piece_index).count;
        at = max_i64(at, tokens.first + range.first + (range.count - piece) / 2);
        for (remaining += piece; remaining > 0 && at < range_end(tokens);)
            at = take_text(c, at, wanted / 2, &remaining);
        data_report_progress(c->context, "splitting", c->corpus->path, piece_index, pieces);
    }
}

// Selects from each input file separately, so that its split does not depend on the other files or
// on train.seq_len. Consecutive files that are too small to sample alone are treated as one file.
static void choose_by_input(const CandidatePicker *c, double share) {
    void (*choose)(const CandidatePicker *, double, Range) =
        c->corpus->chat ? choose_conversations : choose_text;
    const double minimum = c->corpus->chat ? 1 : MIN_PIECES * MIN_PIECE;
    Range small = {0};
    for (size_t i = 0; i < c->corpus->input_count; i++) {
        const Range input =
            c->corpus->chat ? c->corpus->inputs[i].documents : corpus_input_tokens(c->corpus, i);
        if (share * (double)input.count < minimum) {
            small.count = range_end(input) - small.first;
            continue;
        }
        choose(c, share, small);
        choose(c, share, input);
        small = (Range){range_end(input), 0};
    }
    choose(c, share, small);
}

void candidates_add(SplitCandidates *candidates, const BlendComponent *components, size_t index,
                    size_t count, DataContext *context) {
    const BlendComponent *component = &components[index];
    const Corpus *corpus = &component->corpus;
    const CandidatePicker picker = {candidates, corpus,  &component->packing,
                                    index,      context, held_out_limits(component, context)};
    const int64_t limit = ceil_div(MAX_TOKENS, (int64_t)count);
    const double asked = context->recipe->data.validation,
                 share = fmin(asked, (double)limit / (double)corpus->size);
    if (share < asked && recipe_set_explicitly(context->recipe, "data.validation"))
        note(context->notes, "%s is large, so data.validation holds out only %s of its tokens",
             corpus->path, format_grouped(limit).text);
    const double minimum =
        (double)min_i64(context->recipe->train.seq_len, MIN_PIECE) / (double)corpus->size;
    if (!corpus->chat)
        exempt_small_inputs(&picker, 4 * MIN_PIECE);
    choose_by_input(&picker, corpus->chat ? share : fmax(share, minimum));
    free(picker.limits);
}
