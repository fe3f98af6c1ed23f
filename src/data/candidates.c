#include "data/candidates.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/text.h"

// Over all parts. Every rank reads what is held out when it starts, and more would not be
// evaluated.
enum { MOST_TOKENS = 1 << 24, MOST_PLACES = 2048 };

static void candidates_take(Candidates *candidates, Candidate candidate) {
    candidates->items = grow(candidates->items, candidates->count, sizeof *candidates->items);
    candidates->items[candidates->count++] = candidate;
}

int64_t *held_out_limits(const Part *part, Intake *intake) {
    const Corpus *corpus = &part->corpus;
    const double most = (1 + intake->recipe->data.validation) / 2;
    int64_t *limits = allocate(corpus->input_count, sizeof *limits);
    for (size_t i = 0; i < corpus->input_count; i++) {
        const Stretch documents = corpus->inputs[i].documents;
        int64_t size = corpus->chat ? 0 : corpus_input_tokens(corpus, i).count - 1;
        for (int64_t d = documents.first; corpus->chat && d < stretch_end(documents); d++)
            size += packing_length(&part->packing, corpus, intake, d) > 0;
        limits[i] = (int64_t)(most * (double)size);
        intake_report(intake, "dividing", corpus->inputs[i].path, 0, 0);
    }
    return limits;
}

typedef struct {
    Candidates *candidates;
    const Part *part;
    size_t index;
    Intake *intake;
    int64_t *limits;
} Choice;

// The conversations are cut into equal groups, and one is drawn from each. A draw, unlike a fixed
// step, cannot fall in with a period of the data. If its input cannot spare it, the next one goes.
// The groups do not depend on how many follow, so data that grows keeps what it held out.
static void choose_conversations(const Choice *c, double share) {
    const Corpus *corpus = &c->part->corpus;
    const int64_t usable = c->part->packing.usable,
                  wanted = min_i64(llround(share * (double)usable), usable - 1);
    const uint64_t key = random_key(0, "validation");
    for (int64_t d = 0, seen = 0, taken = 0; d < corpus->documents && taken < wanted; d++) {
        if (!packing_length(&c->part->packing, corpus, c->intake, d))
            continue;
        const int64_t first = (int64_t)((double)taken / share);
        const Stretch group = {first,
                               min_i64((int64_t)((double)(taken + 1) / share), usable) - first};
        const int64_t drawn = (int64_t)(random_bits(key, (uint64_t)taken) % (uint64_t)group.count);
        if (seen++ < group.first + drawn)
            continue;
        int64_t *limit = &c->limits[corpus_input_with(corpus, d)];
        if (*limit > 0) {
            --*limit;
            taken++;
            candidates_take(c->candidates,
                            (Candidate){c->index, d, {0, corpus_document(corpus, d).count}});
        }
    }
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
    const Stretch document = corpus_document(corpus, number);
    int64_t *limit = &c->limits[input];
    const bool is_whole =
        document.count <= longest_whole && corpus->inputs[input].documents.count > 1;
    if (!*limit)
        return max_i64(stretch_end(document), stretch_end(corpus_input_tokens(corpus, input)));
    if (is_whole && (at > document.first || document.count > *limit))
        return stretch_end(document);
    const int64_t count =
        is_whole ? document.count : min_i64(min_i64(*owed, *limit), stretch_end(document) - at);
    candidates_take(c->candidates, (Candidate){c->index, number, {at - document.first, count}});
    *limit -= count;
    *owed -= count;
    return at + count;
}

// A whole number of sequences, from the middles of equal ranges of the text. Each place gives whole
// sequences too, unless there would then be only a few places.
static void choose_text(const Choice *c, double share, int64_t most_places) {
    enum { FEW_PLACES = 16, SHORTEST_PIECE = 64 };
    const int64_t size = c->part->corpus.size, seq_len = c->intake->recipe->train.seq_len,
                  sequences = max_i64(llround(share * (double)size / (double)seq_len), 1),
                  wanted = sequences * seq_len,
                  places = max_i64(min_i64(sequences, most_places),
                                   min_i64(wanted / SHORTEST_PIECE, FEW_PLACES)),
                  unit = places <= sequences ? seq_len : 1;
    spare_small_inputs(c, wanted / places);
    for (int64_t place = 0, at = 1, owed = 0; place < places; place++) {
        const Stretch range = share_of(size, places, place);
        const int64_t piece = share_of(wanted / unit, places, place).count * unit;
        at = max_i64(at, range.first + (range.count - piece) / 2);
        for (owed += piece; owed > 0 && at < size;)
            at = take_text(c, at, wanted / 2, &owed);
        intake_report(c->intake, "dividing", c->part->corpus.files->tokens.path, place, places);
    }
}

void candidates_add(Candidates *candidates, const Part *parts, size_t index, size_t count,
                    Intake *intake) {
    enum { LEAST_PLACES = 64 };
    const Part *part = &parts[index];
    const Choice choice = {candidates, part, index, intake, held_out_limits(part, intake)};
    const int64_t most = ceil_div(MOST_TOKENS, (int64_t)count);
    const double asked = intake->recipe->data.validation,
                 share = fmin(asked, (double)most / (double)part->corpus.size);
    if (share < asked && recipe_gives(intake->recipe, "data.validation"))
        note(intake->notes, "%s is large, so data.validation holds out only %s of its tokens",
             part->corpus.files->tokens.path, format_grouped(most).text);
    if (part->corpus.chat)
        choose_conversations(&choice, share);
    else
        choose_text(&choice, share, max_i64(MOST_PLACES / (int64_t)count, LEAST_PLACES));
    free(choice.limits);
}
