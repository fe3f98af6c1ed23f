#include "io/data/candidates.h"

#include <math.h>
#include <stdlib.h>

#include "base/text.h"

// Over all parts. Every rank reads what is held out when it starts, and more would not be
// evaluated.
enum { MAX_TOKENS = 1 << 24 };

// Text is held out in pieces of LONG_PIECE tokens, or in FEW_PLACES shorter ones. That is a prime,
// so that the places do not fall alike in the copies of a repeated document.
enum { LONG_PIECE = 8192, FEW_PLACES = 17, SHORTEST_PIECE = 64 };

static void candidates_take(Candidates *candidates, Candidate candidate) {
    candidates->items = grow(candidates->items, candidates->count, sizeof *candidates->items);
    candidates->items[candidates->count++] = candidate;
}

int64_t *held_out_limits(const Part *part, DataContext *data_context) {
    const Corpus *corpus = &part->corpus;
    const double most = (1 + data_context->recipe->data.validation) / 2;
    int64_t *limits = allocate(corpus->input_count, sizeof *limits);
    for (size_t i = 0; i < corpus->input_count; i++) {
        const Range documents = corpus->inputs[i].documents;
        int64_t size = corpus->chat ? 0 : corpus_input_tokens(corpus, i).count - 1;
        for (int64_t d = documents.first; corpus->chat && d < range_end(documents); d++)
            size += packing_length(&part->packing, corpus, data_context, d) > 0;
        limits[i] = (int64_t)(most * (double)size);
        data_report_progress(data_context, "dividing", corpus->inputs[i].path, 0, 0);
    }
    return limits;
}

typedef struct {
    Candidates *candidates;
    const Part *part;
    size_t index;
    DataContext *data_context;
    int64_t *limits;
} Choice;

static void take_conversation(const Choice *c, int64_t document) {
    const Corpus *corpus = &c->part->corpus;
    int64_t *limit = &c->limits[corpus_input_with(corpus, document)];
    if (*limit > 0) {
        --*limit;
        candidates_take(
            c->candidates,
            (Candidate){c->index, document, {0, corpus_document(corpus, document).count}});
    }
}

// A conversation's own hash decides, so no line that is added, removed or moved changes its side.
// If that takes none though the share would round to one, the lowest hash goes.
static void choose_conversations(const Choice *c, double share, Range documents) {
    const Corpus *corpus = &c->part->corpus;
    int64_t lowest_at = 0;
    double lowest = INFINITY;
    for (int64_t d = documents.first; d < range_end(documents); d++) {
        if (!packing_length(&c->part->packing, corpus, c->data_context, d))
            continue;
        const double draw = 0x1p-64 * (double)corpus_hash(corpus, corpus_document(corpus, d));
        if (draw < share)
            take_conversation(c, d);
        lowest_at = draw < lowest ? d : lowest_at;
        lowest = fmin(lowest, draw);
    }
    if (isfinite(lowest) && lowest >= share && llround(share * (double)documents.count) > 0)
        take_conversation(c, lowest_at);
}

// Inputs of a few pieces stay whole, unless much of the corpus is in such inputs.
static void spare_small_inputs(const Choice *c, int64_t piece) {
    const Corpus *corpus = &c->part->corpus;
    int64_t in_small = 0, in_all = 0;
    for (size_t i = 0; i < corpus->input_count; i++) {
        in_small += c->limits[i] < 2 * piece ? c->limits[i] : 0;
        in_all += c->limits[i];
    }
    for (size_t i = 0; 4 * in_small < in_all && i < corpus->input_count; i++)
        c->limits[i] = c->limits[i] < 2 * piece ? 0 : c->limits[i];
}

// Takes what it can at token `at`, out of `*owed`, and returns where to go on. A document of up to
// `longest_whole` tokens is taken whole or not at all, if its input can spare that much.
static int64_t take_text(const Choice *c, int64_t at, int64_t longest_whole, int64_t *owed) {
    const Corpus *corpus = &c->part->corpus;
    const int64_t number = corpus_document_at(corpus, at);
    const size_t input = corpus_input_with(corpus, number);
    const Range document = corpus_document(corpus, number);
    int64_t *limit = &c->limits[input];
    const bool is_whole =
        document.count <= longest_whole && corpus->inputs[input].documents.count > 1;
    if (!*limit)
        return max_i64(range_end(document), range_end(corpus_input_tokens(corpus, input)));
    if (is_whole && (at > document.first || document.count > *limit))
        return range_end(document);
    const int64_t count =
        is_whole ? document.count : min_i64(min_i64(*owed, *limit), range_end(document) - at);
    candidates_take(c->candidates, (Candidate){c->index, number, {at - document.first, count}});
    *limit -= count;
    *owed -= count;
    return at + count;
}

// From the middles of equal ranges of those tokens.
static void choose_text(const Choice *c, double share, Range tokens) {
    const int64_t wanted = llround(share * (double)tokens.count),
                  places = max_i64(max_i64(wanted / LONG_PIECE, 1),
                                   min_i64(wanted / SHORTEST_PIECE, FEW_PLACES));
    for (int64_t place = 0, at = 1, owed = 0; place < places; place++) {
        const Range range = share_of(tokens.count, places, place);
        const int64_t piece = share_of(wanted, places, place).count;
        at = max_i64(at, tokens.first + range.first + (range.count - piece) / 2);
        for (owed += piece; owed > 0 && at < range_end(tokens);)
            at = take_text(c, at, wanted / 2, &owed);
        data_report_progress(c->data_context, "dividing", c->part->corpus.files->tokens.path, place,
                             places);
    }
}

// What an input holds out depends on that input and the share alone, and not on the other files or
// the length of a sequence. Inputs that are too small for that are joined with their neighbours.
static void choose_by_input(const Choice *c, double share) {
    const Corpus *corpus = &c->part->corpus;
    void (*choose)(const Choice *, double, Range) =
        corpus->chat ? choose_conversations : choose_text;
    const double least = corpus->chat ? 1 : FEW_PLACES * SHORTEST_PIECE;
    Range small = {0};
    for (size_t i = 0; i < corpus->input_count; i++) {
        const Range input =
            corpus->chat ? corpus->inputs[i].documents : corpus_input_tokens(corpus, i);
        if (share * (double)input.count < least) {
            small.count = range_end(input) - small.first;
            continue;
        }
        choose(c, share, small);
        choose(c, share, input);
        small = (Range){range_end(input), 0};
    }
    choose(c, share, small);
}

void candidates_add(Candidates *candidates, const Part *parts, size_t index, size_t count,
                    DataContext *data_context) {
    const Part *part = &parts[index];
    const Choice choice = {candidates, part, index, data_context,
                           held_out_limits(part, data_context)};
    const int64_t most = ceil_div(MAX_TOKENS, (int64_t)count);
    const double asked = data_context->recipe->data.validation,
                 share = fmin(asked, (double)most / (double)part->corpus.size);
    if (share < asked && recipe_gives(data_context->recipe, "data.validation"))
        note(data_context->notes, "%s is large, so data.validation holds out only %s of its tokens",
             part->corpus.files->tokens.path, format_grouped(most).text);
    const double least = (double)min_i64(data_context->recipe->train.seq_len, SHORTEST_PIECE) /
                         (double)part->corpus.size;
    if (!part->corpus.chat)
        spare_small_inputs(&choice, 4 * SHORTEST_PIECE);
    choose_by_input(&choice, part->corpus.chat ? share : fmax(share, least));
    free(choice.limits);
}
