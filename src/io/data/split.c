#include "io/data/split.h"

#include <math.h>
#include <stdlib.h>

#include "base/text.h"
#include "io/data/split_candidates.h"

enum {
    MAX_COPIES = 4096, // a document with more duplicates stays in training
    // If more candidates than this start with the same turns, those turns are a common opening,
    // such as a greeting. A conversation that has only those turns is then not a copy of any of
    // them.
    MAX_BRANCHES = 8,
};

typedef struct {
    size_t component;
    int64_t document;
} DocumentRef;

// A set of identical documents.
typedef struct {
    DocumentRef *copies;
    size_t count;
    bool is_in_validation_files;
    bool is_held_whole;
} DuplicateGroup;

typedef struct {
    BlendComponent *components;
    size_t training_count;
    DataContext *context;
    const SeenData *seen;
    SplitCandidates candidates;
    Excerpts excerpts;      // one per candidate, then one per document of the validation files
    Excerpts prefixes;      // the candidate conversations, cut after each reply but the last
    size_t *prefix_owners;  // maps a prefix's number to its candidate
    DuplicateGroup *groups; // indexed by the group's first excerpt
    size_t *group_of;       // maps an excerpt's number to its group
    bool *is_held;          // indexed by an excerpt's number
    int64_t **limits;       // per component; see held_out_limits()
} DatasetSplitter;

static bool refuse_short_text(const BlendComponent *component, const DataContext *context,
                              int64_t held_out, Error *error) {
    return fail_input(error,
                      "%s: the text is too short: it has %lld %s, but one sequence needs %lld "
                      "(train.seq_len + 1) and data.validation holds out %lld",
                      component->corpus.path, (long long)component->corpus.size,
                      tokenizer_is_bytes(context->tokenizer) ? "bytes" : "tokens",
                      (long long)context->recipe->train.seq_len + 1, (long long)held_out);
}

// The validation size under data.version 1. Both versions use it to detect text that is too short.
static int64_t tokens_to_hold_out(const BlendComponent *component, const DataContext *context) {
    const double share = component->has_validation ? 0 : context->recipe->data.validation;
    return share > 0 ? max_i64(llround(share * (double)component->corpus.size),
                               context->recipe->train.seq_len + 1)
                     : 0;
}

static bool is_too_short(const BlendComponent *component, const DataContext *context) {
    return !component->corpus.chat &&
           component->corpus.size - tokens_to_hold_out(component, context) <=
               context->recipe->train.seq_len;
}

// Under data.version 1, the validation split is the end of the corpus.
static void hold_out_the_end(BlendComponent *component, DataContext *context) {
    const Corpus *corpus = &component->corpus;
    if (corpus->chat) {
        const int64_t usable = component->packing.usable;
        int64_t first = corpus->documents,
                left =
                    min_i64(llround(context->recipe->data.validation * (double)usable), usable - 1);
        while (left)
            left -= packing_length(&component->packing, context, --first) > 0;
        ranges_add(&component->validation, (Range){first, corpus->documents - first});
    } else if (tokens_to_hold_out(component, context)) {
        const int64_t first = corpus->size - tokens_to_hold_out(component, context);
        // The first held-out token is only an input, so it is a target in neither split.
        ranges_add(&component->unused, (Range){first, 1});
        ranges_add(&component->validation, (Range){first + 1, corpus->size - first - 1});
    }
}

// Returns the tokens by which documents are compared. A conversation is cut after its last target.
static Range content_of(const DatasetSplitter *s, const BlendComponent *component,
                        int64_t document) {
    Range tokens = corpus_document(&component->corpus, document);
    if (component->corpus.chat && s->context->recipe->data.too_long == TOO_LONG_TRUNCATE)
        tokens.count = min_i64(tokens.count, s->context->recipe->train.seq_len + 1);
    const unsigned char *mask =
        component->corpus.chat ? corpus_mask(&component->corpus, document) : NULL;
    while (mask && tokens.count > 1 && !mask[tokens.count - 1])
        tokens.count--;
    return tokens;
}

// Some datasets have a line per dialogue turn, repeating the earlier turns. To match these lines,
// each call extends `prefix` (initially empty) by one reply. Returns false at the last reply.
static bool next_prefix(const BlendComponent *component, int64_t document, Range content,
                        Range *prefix) {
    return component->corpus.chat && corpus_next_reply(&component->corpus, document, prefix) &&
           prefix->count < content.count;
}

static void list_prefixes(DatasetSplitter *s, size_t number) {
    const SplitCandidate *candidate = &s->candidates.items[number];
    const BlendComponent *component = &s->components[candidate->component];
    const Range content = content_of(s, component, candidate->document);
    for (Range prefix = {0}; next_prefix(component, candidate->document, content, &prefix);) {
        s->prefix_owners = grow(s->prefix_owners, s->prefixes.count, sizeof *s->prefix_owners);
        s->prefix_owners[s->prefixes.count] = number;
        excerpts_add(&s->prefixes, &component->corpus, prefix, (Range){0, prefix.count});
    }
}

static void list_excerpts(DatasetSplitter *s, size_t component_count) {
    for (size_t i = 0; i < s->candidates.count; i++) {
        const SplitCandidate *candidate = &s->candidates.items[i];
        const BlendComponent *component = &s->components[candidate->component];
        excerpts_add(&s->excerpts, &component->corpus,
                     content_of(s, component, candidate->document), candidate->tokens);
        list_prefixes(s, i);
        data_report_progress(s->context, "splitting", component->corpus.path, 0, 0);
        corpus_release(&component->corpus, s->context, candidate->document);
    }
    for (const BlendComponent *component = s->components + s->training_count;
         component < s->components + component_count; component++) {
        for (int64_t d = 0; d < component->corpus.documents; d++) {
            const Range content = content_of(s, component, d);
            excerpts_add(&s->excerpts, &component->corpus, content, (Range){0, content.count});
            data_report_progress(s->context, "reading", component->corpus.path, d,
                                 component->corpus.documents);
        }
    }
    excerpts_sort(&s->excerpts);
    excerpts_sort(&s->prefixes);
}

static void form_groups(DatasetSplitter *s) {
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
        s->groups[first].is_in_validation_files |= s->is_held[number];
    }
}

static void add_copy(DuplicateGroup *group, DocumentRef copy) {
    const DocumentRef *last = group->count ? &group->copies[group->count - 1] : NULL;
    if (group->count > MAX_COPIES ||
        (last && last->component == copy.component && last->document == copy.document))
        return;
    group->copies = grow(group->copies, group->count, sizeof *group->copies);
    group->copies[group->count++] = copy;
}

// A conversation that is a prefix or an extension of a candidate counts as its duplicate.
static void match_by_prefix(DatasetSplitter *s, DocumentRef copy, Range content) {
    const BlendComponent *component = &s->components[copy.component];
    const Range longer = excerpts_find(&s->prefixes, &component->corpus, content);
    for (int64_t i = longer.first; longer.count <= MAX_BRANCHES && i < range_end(longer); i++)
        add_copy(&s->groups[s->group_of[s->prefix_owners[s->prefixes.items[i].number]]], copy);
    for (Range prefix = {0}; next_prefix(component, copy.document, content, &prefix);) {
        const Range shorter = excerpts_find(&s->excerpts, &component->corpus, prefix);
        if (shorter.count)
            add_copy(&s->groups[shorter.first], copy);
    }
}

static void search_component(DatasetSplitter *s, size_t index) {
    BlendComponent *component = &s->components[index];
    const Corpus *corpus = &component->corpus;
    int64_t unused = 0;
    for (int64_t d = 0; d < corpus->documents; d++) {
        if (d % 256 == 0)
            data_report_progress(s->context, "comparing", corpus->path, d, corpus->documents);
        corpus_release(corpus, s->context, d);
        if (corpus->chat && !packing_length(&component->packing, s->context, d))
            continue;
        const Range content = content_of(s, component, d),
                    found = excerpts_find(&s->excerpts, corpus, content);
        if (corpus->chat && !(found.count && s->groups[found.first].is_in_validation_files))
            match_by_prefix(s, (DocumentRef){index, d}, content);
        if (!found.count)
            continue;
        if (s->groups[found.first].is_in_validation_files) {
            ranges_add(&component->unused,
                       component_units(component, d, (Range){0, content.count}));
            unused++;
        } else {
            add_copy(&s->groups[found.first], (DocumentRef){index, d});
        }
    }
    if (unused)
        note(s->context->notes, "%s: left out %s %s%s found in the held-out files too",
             corpus->path, format_grouped(unused).text, corpus->chat ? "conversation" : "document",
             unused > 1 ? "s" : "");
}

static void find_copies(DatasetSplitter *s) {
    for (size_t i = 0; i < s->training_count; i++) {
        if (component_is_deduplicated(&s->components[i], s->training_count))
            search_component(s, i);
    }
    for (size_t i = 0; i < s->candidates.count; i++) {
        const SplitCandidate *candidate = &s->candidates.items[i];
        if (!component_is_deduplicated(&s->components[candidate->component], s->training_count))
            add_copy(&s->groups[s->group_of[i]],
                     (DocumentRef){candidate->component, candidate->document});
    }
}

// Subtracts `tokens` from the held-out limit of each duplicate's input file, or adds them back if
// `sign` is -1. Returns whether all of those limits are still non-negative.
static bool charge_inputs(const DatasetSplitter *s, const DuplicateGroup *group, Range tokens,
                          int64_t sign) {
    bool are_within = true;
    for (const DocumentRef *copy = group->copies; copy < group->copies + group->count; copy++) {
        const Corpus *corpus = &s->components[copy->component].corpus;
        int64_t *limit = &s->limits[copy->component][corpus_input_with(corpus, copy->document)];
        *limit -= sign * (corpus->chat ? 1 : tokens.count);
        are_within &= *limit >= 0;
    }
    return are_within;
}

static bool hold_out(DatasetSplitter *s, size_t number) {
    const SplitCandidate *candidate = &s->candidates.items[number];
    DuplicateGroup *group = &s->groups[s->group_of[number]];
    if (group->is_in_validation_files || group->is_held_whole || group->count > MAX_COPIES)
        return false;
    if (!charge_inputs(s, group, candidate->tokens, 1)) {
        charge_inputs(s, group, candidate->tokens, -1);
        return false;
    }
    for (const DocumentRef *copy = group->copies; copy < group->copies + group->count; copy++) {
        BlendComponent *component = &s->components[copy->component];
        ranges_add(&component->validation,
                   component_units(component, copy->document, candidate->tokens));
    }
    group->is_held_whole = candidate->tokens.count >= s->excerpts.items[s->group_of[number]].length;
    return s->is_held[number] = true;
}

// Decides which candidates to hold out. Holding out a candidate also holds out its copies, which
// would inflate the validation fraction. To compensate, each candidate adds 1 to `credit`, and one
// that has k copies is accepted only when it can take k from `credit`. If that leaves a component
// with no validation data, it gets the first candidate that can be held out.
static void accept_candidates(DatasetSplitter *s) {
    for (size_t first = 0, end = 0; first < s->candidates.count; first = end) {
        const size_t component = s->candidates.items[first].component;
        size_t credit = 0;
        for (; end < s->candidates.count && s->candidates.items[end].component == component;
             end++) {
            const size_t copies = s->groups[s->group_of[end]].count;
            if (++credit >= copies && hold_out(s, end))
                credit -= copies;
        }
        for (size_t i = first; i < end && !s->components[component].validation.count; i++)
            hold_out(s, i);
    }
}

// Keeps the held-out excerpts, to mask them from the loss in components too large to deduplicate.
static void keep_held_excerpts(DatasetSplitter *s, Excerpts *held_out) {
    size_t kept = 0;
    for (size_t i = 0; i < s->excerpts.count; i++) {
        if (s->is_held[s->excerpts.items[i].number])
            s->excerpts.items[kept++] = s->excerpts.items[i];
    }
    s->excerpts.count = kept;
    bool are_needed = false;
    for (BlendComponent *component = s->components; component < s->components + s->training_count;
         component++) {
        component->masked =
            kept && !component_is_deduplicated(component, s->training_count) ? held_out : NULL;
        are_needed |= component->masked != NULL;
    }
    *held_out = s->excerpts;
    if (!are_needed)
        excerpts_free(held_out);
}

static void drop_seen_candidates(DatasetSplitter *s) {
    size_t kept = 0;
    for (size_t i = 0; i < s->candidates.count; i++) {
        const SplitCandidate candidate = s->candidates.items[i];
        BlendComponent *component = &s->components[candidate.component];
        if (seen_has(s->seen, component, candidate.document, candidate.tokens))
            component->was_seen = true;
        else
            s->candidates.items[kept++] = candidate;
    }
    s->candidates.count = kept;
}

static void hold_out_evenly(DatasetSplitter *s, size_t component_count, Excerpts *held_out) {
    for (size_t i = 0; i < s->training_count; i++) {
        if (tokens_to_hold_out(&s->components[i], s->context) &&
            !is_too_short(&s->components[i], s->context))
            candidates_add(&s->candidates, s->components, i, s->training_count, s->context);
    }
    drop_seen_candidates(s);
    list_excerpts(s, component_count);
    if (!s->excerpts.count)
        return;
    form_groups(s);
    find_copies(s);
    s->limits = allocate(s->training_count, sizeof *s->limits);
    for (size_t i = 0; s->candidates.count && i < s->training_count; i++)
        s->limits[i] = held_out_limits(&s->components[i], s->context);
    accept_candidates(s);
    for (size_t i = 0; i < s->training_count; i++)
        free(s->limits[i]);
    for (size_t i = 0; i < s->excerpts.count; i++)
        free(s->groups[i].copies);
    keep_held_excerpts(s, held_out);
    excerpts_free(&s->prefixes);
    free(s->prefix_owners);
    free(s->limits);
    free(s->groups);
    free(s->group_of);
    free(s->is_held);
}

// One conversation may be stored as several documents that repeat its earlier turns; see
// corpus_continues(). If `documents` has any of those, this adds the others, so that they all end
// up in the same split.
static void add_other_samples(const Corpus *corpus, DataContext *context, Ranges *documents) {
    for (size_t i = 0, count = corpus->chat ? documents->count : 0; i < count; i++) {
        int64_t first = documents->items[i].numbers.first,
                end = range_end(documents->items[i].numbers);
        while (first && corpus_continues(corpus, first))
            first--;
        while (corpus_continues(corpus, end))
            end++;
        corpus_release(corpus, context, first);
        ranges_add(documents, (Range){first, end - first});
    }
}

bool split_components(BlendComponent *components, size_t training_count, size_t count,
                      const SeenData *seen, Excerpts *held_out, DataContext *context,
                      Error *error) {
    const bool is_version_1 = data_is_version_1(context);
    for (BlendComponent *component = components; component < components + training_count;
         component++) {
        // In a blend, a short text is allowed and is padded to one sample.
        if (is_too_short(component, context) && (is_version_1 || training_count == 1))
            return refuse_short_text(component, context, tokens_to_hold_out(component, context),
                                     error);
        if (is_version_1)
            hold_out_the_end(component, context);
    }
    DatasetSplitter splitter = {components, training_count, context, seen};
    if (!is_version_1)
        hold_out_evenly(&splitter, count, held_out);
    free(splitter.candidates.items);
    for (BlendComponent *component = components; component < components + training_count;
         component++) {
        add_other_samples(&component->corpus, context, &component->validation);
        add_other_samples(&component->corpus, context, &component->unused);
        ranges_sort(&component->validation);
        ranges_sort(&component->unused);
    }
    return true;
}
