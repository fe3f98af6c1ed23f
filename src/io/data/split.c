#include "io/data/split.h"

#include <math.h>
#include <stdlib.h>

#include "base/text.h"
#include "io/data/candidates.h"

enum {
    MAX_COPIES = 4096, // a document that has more is trained on
    MAX_BRANCHES = 8,  // an opening that more candidates share is only a greeting
};

typedef struct {
    size_t part;
    int64_t document;
} Copy;

// The documents that have one content.
typedef struct {
    Copy *copies;
    size_t count;
    bool is_in_files; // for validation
    bool is_held_whole;
} Group;

typedef struct {
    Part *parts;
    size_t training_count;
    DataContext *data_context;
    const SeenData *seen;
    Candidates candidates;
    Excerpts excerpts; // one for each candidate, and then for each document of the validation files
    Excerpts openings; // of the candidate conversations, up to each reply but the last
    size_t *opened;    // by an opening's number, its candidate
    Group *groups;     // each at the index of its first excerpt
    size_t *group_of;  // by an excerpt's number
    bool *is_held;     // likewise
    int64_t **limits;  // for each part; see held_out_limits()
} Splitter;

static bool refuse_short_text(const Part *part, const DataContext *data_context, int64_t held_out,
                              Error *error) {
    return fail_input(error,
                      "%s: the text is too short: it has %lld %s, but one sequence needs %lld "
                      "(train.seq_len + 1) and data.validation holds out %lld",
                      part->corpus.files->tokens.path, (long long)part->corpus.size,
                      tokenizer_is_bytes(data_context->tokenizer) ? "bytes" : "tokens",
                      (long long)data_context->recipe->train.seq_len + 1, (long long)held_out);
}

// By the rule of data.version 1, which also decides whether a text is too short.
static int64_t tokens_to_hold_out(const Part *part, const DataContext *data_context) {
    const double share = part->has_validation ? 0 : data_context->recipe->data.validation;
    return share > 0 ? max_i64(llround(share * (double)part->corpus.size),
                               data_context->recipe->train.seq_len + 1)
                     : 0;
}

static bool is_too_short(const Part *part, const DataContext *data_context) {
    return !part->corpus.chat && part->corpus.size - tokens_to_hold_out(part, data_context) <=
                                     data_context->recipe->train.seq_len;
}

// The rule of data.version 1.
static void hold_out_the_end(Part *part, DataContext *data_context) {
    const Corpus *corpus = &part->corpus;
    if (corpus->chat) {
        const int64_t usable = part->packing.usable;
        int64_t first = corpus->documents,
                left = min_i64(llround(data_context->recipe->data.validation * (double)usable),
                               usable - 1);
        while (left)
            left -= packing_length(&part->packing, corpus, data_context, --first) > 0;
        ranges_add(&part->validation, (Range){first, corpus->documents - first});
    } else if (tokens_to_hold_out(part, data_context)) {
        const int64_t first = corpus->size - tokens_to_hold_out(part, data_context);
        ranges_add(&part->unused, (Range){first, 1});
        ranges_add(&part->validation, (Range){first + 1, corpus->size - first - 1});
    }
}

// What the model sees of a document, by which it is compared.
static Range content_of(const Splitter *s, const Part *part, int64_t document) {
    Range tokens = corpus_document(&part->corpus, document);
    if (part->corpus.chat && s->data_context->recipe->data.too_long == TOO_LONG_TRUNCATE)
        tokens.count = min_i64(tokens.count, s->data_context->recipe->train.seq_len + 1);
    const unsigned char *mask = part->corpus.chat ? corpus_mask(&part->corpus, document) : NULL;
    while (mask && tokens.count > 1 && !mask[tokens.count - 1])
        tokens.count--;
    return tokens;
}

// Some datasets have a line for each turn of a dialogue, with all the turns before it. This extends
// `opening`, which starts empty, to the end of the next reply, and is false once that is the last.
static bool next_opening(const Part *part, int64_t document, Range content, Range *opening) {
    return part->corpus.chat && corpus_next_reply(&part->corpus, document, opening) &&
           opening->count < content.count;
}

static void list_openings(Splitter *s, size_t number) {
    const Candidate *candidate = &s->candidates.items[number];
    const Part *part = &s->parts[candidate->part];
    const Range content = content_of(s, part, candidate->document);
    for (Range opening = {0}; next_opening(part, candidate->document, content, &opening);) {
        s->opened = grow(s->opened, s->openings.count, sizeof *s->opened);
        s->opened[s->openings.count] = number;
        excerpts_add(&s->openings, &part->corpus, opening, (Range){0, opening.count});
    }
}

static void list_excerpts(Splitter *s, size_t part_count) {
    for (size_t i = 0; i < s->candidates.count; i++) {
        const Candidate *candidate = &s->candidates.items[i];
        const Part *part = &s->parts[candidate->part];
        excerpts_add(&s->excerpts, &part->corpus, content_of(s, part, candidate->document),
                     candidate->tokens);
        list_openings(s, i);
        data_report_progress(s->data_context, "dividing", part->corpus.files->tokens.path, 0, 0);
        if (i % DOCUMENTS_A_RELEASE == 0)
            corpus_release(&part->corpus, candidate->document);
    }
    for (const Part *part = s->parts + s->training_count; part < s->parts + part_count; part++) {
        for (int64_t d = 0; d < part->corpus.documents; d++) {
            const Range content = content_of(s, part, d);
            excerpts_add(&s->excerpts, &part->corpus, content, (Range){0, content.count});
            data_report_progress(s->data_context, "reading", part->corpus.files->tokens.path, d,
                                 part->corpus.documents);
        }
    }
    excerpts_sort(&s->excerpts);
    excerpts_sort(&s->openings);
}

static void form_groups(Splitter *s) {
    const Excerpt *items = s->excerpts.items;
    s->groups = allocate(s->excerpts.count, sizeof *s->groups);
    s->group_of = allocate(s->excerpts.count, sizeof *s->group_of);
    s->is_held = allocate(s->excerpts.count, sizeof *s->is_held);
    for (size_t i = 0, first = 0; i < s->excerpts.count; i++) {
        if (items[i].length != items[first].length || items[i].hash != items[first].hash)
            first = i;
        const size_t number = items[i].number;
        s->group_of[number] = first;
        s->is_held[number] = number >= s->candidates.count;
        s->groups[first].is_in_files |= s->is_held[number];
    }
}

static void add_copy(Group *group, Copy copy) {
    const Copy *last = group->count ? &group->copies[group->count - 1] : NULL;
    if (group->count > MAX_COPIES ||
        (last && last->part == copy.part && last->document == copy.document))
        return;
    group->copies = grow(group->copies, group->count, sizeof *group->copies);
    group->copies[group->count++] = copy;
}

// A conversation that opens a candidate, or that a candidate opens, counts as a copy of it.
static void add_to_its_dialogues(Splitter *s, Copy copy, Range content) {
    const Part *part = &s->parts[copy.part];
    const Range longer = excerpts_find(&s->openings, &part->corpus, content);
    for (int64_t i = longer.first; longer.count <= MAX_BRANCHES && i < range_end(longer); i++)
        add_copy(&s->groups[s->group_of[s->opened[s->openings.items[i].number]]], copy);
    for (Range opening = {0}; next_opening(part, copy.document, content, &opening);) {
        const Range shorter = excerpts_find(&s->excerpts, &part->corpus, opening);
        if (shorter.count)
            add_copy(&s->groups[shorter.first], copy);
    }
}

static void search_part(Splitter *s, size_t index) {
    Part *part = &s->parts[index];
    const Corpus *corpus = &part->corpus;
    int64_t unused = 0;
    for (int64_t d = 0; d < corpus->documents; d++) {
        if (d % DOCUMENTS_A_RELEASE == 0) {
            data_report_progress(s->data_context, "comparing", corpus->files->tokens.path, d,
                                 corpus->documents);
            corpus_release(corpus, d);
        }
        if (corpus->chat && !packing_length(&part->packing, corpus, s->data_context, d))
            continue;
        const Range content = content_of(s, part, d),
                    found = excerpts_find(&s->excerpts, corpus, content);
        if (corpus->chat && !(found.count && s->groups[found.first].is_in_files))
            add_to_its_dialogues(s, (Copy){index, d}, content);
        if (!found.count)
            continue;
        if (s->groups[found.first].is_in_files) {
            ranges_add(&part->unused, part_units(part, d, (Range){0, content.count}));
            unused++;
        } else {
            add_copy(&s->groups[found.first], (Copy){index, d});
        }
    }
    if (unused)
        note(s->data_context->notes, "%s: left out %s %s%s that the held-out files have too",
             corpus->files->tokens.path, format_grouped(unused).text,
             corpus->chat ? "conversation" : "document", unused > 1 ? "s" : "");
}

static void find_copies(Splitter *s) {
    for (size_t i = 0; i < s->training_count; i++) {
        if (part_is_searched(&s->parts[i], s->training_count))
            search_part(s, i);
    }
    for (size_t i = 0; i < s->candidates.count; i++) {
        const Candidate *candidate = &s->candidates.items[i];
        if (!part_is_searched(&s->parts[candidate->part], s->training_count))
            add_copy(&s->groups[s->group_of[i]], (Copy){candidate->part, candidate->document});
    }
}

// Takes those tokens of each copy out of its input's limit, or with a `sign` of -1 gives them back.
// Returns whether all are within their limits.
static bool charge_inputs(const Splitter *s, const Group *group, Range tokens, int64_t sign) {
    bool are_within = true;
    for (const Copy *copy = group->copies; copy < group->copies + group->count; copy++) {
        const Corpus *corpus = &s->parts[copy->part].corpus;
        int64_t *limit = &s->limits[copy->part][corpus_input_with(corpus, copy->document)];
        *limit -= sign * (corpus->chat ? 1 : tokens.count);
        are_within &= *limit >= 0;
    }
    return are_within;
}

static bool hold_out(Splitter *s, size_t number) {
    const Candidate *candidate = &s->candidates.items[number];
    Group *group = &s->groups[s->group_of[number]];
    if (group->is_in_files || group->is_held_whole || group->count > MAX_COPIES)
        return false;
    if (!charge_inputs(s, group, candidate->tokens, 1)) {
        charge_inputs(s, group, candidate->tokens, -1);
        return false;
    }
    for (const Copy *copy = group->copies; copy < group->copies + group->count; copy++) {
        Part *part = &s->parts[copy->part];
        ranges_add(&part->validation, part_units(part, copy->document, candidate->tokens));
    }
    group->is_held_whole = candidate->tokens.count >= s->excerpts.items[s->group_of[number]].length;
    return s->is_held[number] = true;
}

// A candidate with k copies takes the turns of k candidates, so that the share stays as it is.
static void accept_candidates(Splitter *s) {
    for (size_t first = 0, end = 0; first < s->candidates.count; first = end) {
        const size_t part = s->candidates.items[first].part;
        size_t turns = 0;
        for (; end < s->candidates.count && s->candidates.items[end].part == part; end++) {
            const size_t copies = s->groups[s->group_of[end]].count;
            if (++turns >= copies && hold_out(s, end))
                turns -= copies;
        }
        for (size_t i = first; i < end && !s->parts[part].validation.count; i++)
            hold_out(s, i);
    }
}

// Only the parts that were not searched need them any longer.
static void keep_held_excerpts(Splitter *s, Excerpts *held_out) {
    size_t kept = 0;
    for (size_t i = 0; i < s->excerpts.count; i++) {
        if (s->is_held[s->excerpts.items[i].number])
            s->excerpts.items[kept++] = s->excerpts.items[i];
    }
    s->excerpts.count = kept;
    bool are_needed = false;
    for (Part *part = s->parts; part < s->parts + s->training_count; part++) {
        part->masked = kept && !part_is_searched(part, s->training_count) ? held_out : NULL;
        are_needed |= part->masked != NULL;
    }
    *held_out = s->excerpts;
    if (!are_needed)
        excerpts_free(held_out);
}

static void drop_seen_candidates(Splitter *s) {
    size_t kept = 0;
    for (size_t i = 0; i < s->candidates.count; i++) {
        const Candidate candidate = s->candidates.items[i];
        Part *part = &s->parts[candidate.part];
        if (seen_has(s->seen, part, candidate.document, candidate.tokens))
            part->was_seen = true;
        else
            s->candidates.items[kept++] = candidate;
    }
    s->candidates.count = kept;
}

static void hold_out_evenly(Splitter *s, size_t part_count, Excerpts *held_out) {
    for (size_t i = 0; i < s->training_count; i++) {
        if (tokens_to_hold_out(&s->parts[i], s->data_context) &&
            !is_too_short(&s->parts[i], s->data_context))
            candidates_add(&s->candidates, s->parts, i, s->training_count, s->data_context);
    }
    drop_seen_candidates(s);
    list_excerpts(s, part_count);
    if (!s->excerpts.count) {
        free(s->candidates.items);
        return;
    }
    form_groups(s);
    find_copies(s);
    s->limits = allocate(s->training_count, sizeof *s->limits);
    for (size_t i = 0; s->candidates.count && i < s->training_count; i++)
        s->limits[i] = held_out_limits(&s->parts[i], s->data_context);
    accept_candidates(s);
    for (size_t i = 0; i < s->training_count; i++)
        free(s->limits[i]);
    for (size_t i = 0; i < s->excerpts.count; i++)
        free(s->groups[i].copies);
    keep_held_excerpts(s, held_out);
    excerpts_free(&s->openings);
    free(s->opened);
    free(s->limits);
    free(s->groups);
    free(s->group_of);
    free(s->is_held);
    free(s->candidates.items);
}

bool split_parts(Part *parts, size_t training_count, size_t count, const SeenData *seen,
                 Excerpts *held_out, DataContext *data_context, Error *error) {
    const bool is_version_1 = data_is_version_1(data_context);
    for (Part *part = parts; part < parts + training_count; part++) {
        // A blend trains on a short text too, in a sequence with padding.
        if (is_too_short(part, data_context) && (is_version_1 || training_count == 1))
            return refuse_short_text(part, data_context, tokens_to_hold_out(part, data_context),
                                     error);
        if (is_version_1)
            hold_out_the_end(part, data_context);
    }
    if (!is_version_1)
        hold_out_evenly(&(Splitter){parts, training_count, data_context, seen}, count, held_out);
    for (Part *part = parts; part < parts + training_count; part++) {
        ranges_sort(&part->validation);
        ranges_sort(&part->unused);
    }
    return true;
}
