#include "io/data/seen.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "config/stored_run.h"
#include "io/storage/safetensors.h"

static const char FILE_NAME[] = "seen_data.safetensors", KIND[] = "seen-data-1";
static const char *const TENSORS[] = {"start.trained", "start.held_out", "trained", "held_out"};

// Edited or concatenated text is recognized by its n-grams. As in MinHash, only the lowest hashes
// are kept: one n-gram in SAMPLING, or about MAX_NGRAMS in all for a large corpus.
enum { NGRAM = 32, SAMPLING = 8, MAX_NGRAMS = 1 << 21, NGRAMS_TESTED = 16, INPUT_HEAD = 4096 };

// The role salts the hash, so that one set can hold all three kinds.
typedef enum { AS_DOCUMENT, AS_FIRST_TURNS, AS_INPUT_HEAD } HashRole;

static uint64_t hash_as(HashRole role, const Corpus *corpus, Range tokens) {
    return random_bits(corpus_hash(corpus, tokens), role);
}

static int compare_hashes(const void *first, const void *second) {
    const uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

static void set_add(HashSet *set, uint64_t hash) {
    set->items = grow(set->items, set->count, sizeof *set->items);
    set->items[set->count++] = hash;
}

static void set_sort(HashSet *set) {
    if (!set->count)
        return;
    qsort(set->items, set->count, sizeof *set->items, compare_hashes);
    size_t kept = 1;
    for (size_t i = 1; i < set->count; i++) {
        if (set->items[i] != set->items[kept - 1])
            set->items[kept++] = set->items[i];
    }
    set->count = kept;
}

static bool set_has(const HashSet *set, uint64_t hash) {
    return set->count && bsearch(&hash, set->items, set->count, sizeof hash, compare_hashes);
}

// Adds the hashes of a fraction `share` of the document's n-grams that end within `targets`.
static void sample_ngrams(HashSet *set, const Corpus *corpus, Range document, Range targets,
                          double share) {
    enum { BLOCK = 4096 };
    const uint64_t base = 0x9e3779b97f4a7c15,
                   bound = (uint64_t)(0x1p64 * fmin(share, 1.0 / SAMPLING));
    uint64_t leaving = 1, rolling = 0, window[NGRAM] = {0};
    for (int i = 0; i < NGRAM; i++)
        leaving *= base;
    const int64_t first = max_i64(document.first, targets.first - NGRAM + 1);
    int32_t block[BLOCK];
    for (int64_t at = first; at < range_end(targets); at += BLOCK) {
        const int64_t count = min_i64(BLOCK, range_end(targets) - at);
        corpus_read(corpus, at, count, block);
        for (int64_t i = 0; i < count; i++) {
            uint64_t *oldest = &window[(at + i) % NGRAM];
            rolling = rolling * base - *oldest * leaving + (uint64_t)block[i];
            *oldest = (uint64_t)block[i];
            if (at + i - first >= NGRAM - 1 && random_mix(rolling) < bound)
                set_add(set, random_mix(rolling));
        }
    }
}

static uint64_t hash_input_head(const Corpus *corpus, size_t input) {
    const Range tokens = corpus_input_tokens(corpus, input);
    return hash_as(AS_INPUT_HEAD, corpus, (Range){tokens.first, min_i64(tokens.count, INPUT_HEAD)});
}

// Excludes the first token of a text corpus, which is never a target and so is in neither split.
static Range targets_of(const Corpus *corpus, Range tokens) {
    return corpus->chat ? tokens : range_overlap(tokens, (Range){1, corpus->size - 1});
}

// A conversation counts as seen if it is a prefix or an extension of one that was trained on.
static bool has_conversation(const HashSet *trained, const Corpus *corpus, int64_t document) {
    Range turns = {0};
    while (corpus_next_reply(corpus, document, &turns)) {
        if (set_has(trained, hash_as(AS_DOCUMENT, corpus, turns)))
            return true;
    }
    return set_has(trained, hash_as(AS_FIRST_TURNS, corpus, turns));
}

bool seen_has(const SeenData *seen, const BlendComponent *component, int64_t number, Range tokens) {
    const Corpus *corpus = &component->corpus;
    const Range document = corpus_document(corpus, number),
                targets = targets_of(corpus, (Range){document.first + tokens.first, tokens.count});
    if (!seen->trained.count || set_has(&seen->held_out, corpus_hash(corpus, targets)))
        return false;
    if (corpus->chat)
        return has_conversation(&seen->trained, corpus, number);
    HashSet tested = {0};
    set_add(&tested, hash_as(AS_DOCUMENT, corpus, document));
    set_add(&tested, hash_input_head(corpus, corpus_input_with(corpus, number)));
    sample_ngrams(&tested, corpus, document, targets, (double)NGRAMS_TESTED / (double)tokens.count);
    bool found = false;
    for (size_t i = 0; i < tested.count; i++)
        found |= set_has(&seen->trained, tested.items[i]);
    free(tested.items);
    return found;
}

void seen_leave_out(const SeenData *seen, BlendComponent *component, DataContext *context) {
    enum { PIECE = 1024 }; // a long document is tested in pieces of this size
    const Corpus *corpus = &component->corpus;
    for (int64_t d = 0; seen->trained.count && d < corpus->documents; d++) {
        const Range document = corpus_document(corpus, d);
        if (set_has(&seen->held_out, corpus_hash(corpus, targets_of(corpus, document))))
            continue;
        const int64_t pieces = corpus->chat ? 1 : ceil_div(document.count, PIECE);
        for (int64_t i = 0; i < pieces; i++) {
            const Range piece = split_range(document.count, pieces, i);
            if (seen_has(seen, component, d, piece))
                ranges_add(&component->unused, component_units(component, d, piece));
        }
        data_report_progress(context, "comparing", corpus->path, d, corpus->documents);
    }
    ranges_sort(&component->unused);
    if (component->unused.total)
        note(context->notes,
             "%s: left %s %s out of validation, as model.weights was trained on them", corpus->path,
             format_grouped(component->unused.total).text,
             corpus->chat ? "conversations" : "tokens");
}

// Records `targets`, a range of one document that lies within one split.
static void add_document(SeenData *seen, const Corpus *corpus, int64_t number, Range targets,
                         bool is_held_out, double ngram_share) {
    const Range document = corpus_document(corpus, number);
    if (is_held_out) {
        set_add(&seen->held_out, corpus_hash(corpus, targets));
    } else if (corpus->chat) {
        Range turns = {0};
        while (corpus_next_reply(corpus, number, &turns))
            set_add(&seen->trained, hash_as(AS_FIRST_TURNS, corpus, turns));
        set_add(&seen->trained, hash_as(AS_DOCUMENT, corpus, turns));
    } else {
        if (targets.count == targets_of(corpus, document).count)
            set_add(&seen->trained, hash_as(AS_DOCUMENT, corpus, document));
        sample_ngrams(&seen->trained, corpus, document, targets, ngram_share);
    }
}

static void add_split(SeenData *seen, const BlendComponent *component, const Ranges *split,
                      size_t component_count, DataContext *context) {
    const Corpus *corpus = &component->corpus;
    const double ngram_share = MAX_NGRAMS / ((double)corpus->size * (double)component_count);
    for (const CountedRange *range = split->items; range < split->items + split->count; range++) {
        for (int64_t at = range->numbers.first; at < range_end(range->numbers);) {
            const int64_t number = corpus->chat ? at : corpus_document_at(corpus, at);
            const Range document = corpus_document(corpus, number);
            add_document(seen, corpus, number,
                         corpus->chat ? document : range_overlap(document, range->numbers),
                         split == &component->validation, ngram_share);
            at = corpus->chat ? at + 1 : range_end(document);
            if (number % 256 == 0)
                data_report_progress(context, "recording", corpus->path, number, corpus->documents);
            corpus_release(corpus, context, number);
        }
    }
}

// For text that is too large to scan, only a hash of the start of each input file is recorded.
static SeenData seen_after(const SeenData *before, const BlendComponent *components,
                           size_t training_count, size_t count, DataContext *context) {
    SeenData after = {0};
    for (size_t i = 0; i < before->trained.count; i++)
        set_add(&after.trained, before->trained.items[i]);
    for (const BlendComponent *component = components; component < components + count;
         component++) {
        // A data.version 1 validation split is not recorded: it may be huge, and is never reused.
        if (!data_is_version_1(context))
            add_split(&after, component, &component->validation, training_count, context);
        if (component->is_all_held_out || component_is_deduplicated(component, training_count))
            add_split(&after, component, &component->training, training_count, context);
        else
            for (size_t i = 0; i < component->corpus.input_count; i++)
                set_add(&after.trained, hash_input_head(&component->corpus, i));
    }
    set_sort(&after.trained);
    set_sort(&after.held_out);
    return after;
}

bool seen_write(const SeenData *before, const BlendComponent *components, size_t training_count,
                size_t count, DataContext *context, Error *error) {
    SeenData after = seen_after(before, components, training_count, count, context);
    const HashSet sets[] = {before->trained, before->held_out, after.trained, after.held_out};
    char *path = string_format("%s/%s", context->recipe->out, FILE_NAME);
    SafetensorsWriter writer = {.kind = KIND};
    for (size_t i = 0; i < COUNT_OF(sets); i++)
        safetensors_declare(&writer, TENSORS[i], DTYPE_I64, (Shape){1, {(int64_t)sets[i].count}});
    bool ok = safetensors_begin(&writer, path, error);
    for (size_t i = 0; ok && i < COUNT_OF(sets); i++)
        ok = safetensors_write(&writer, i, 0, (int64_t)sets[i].count, sets[i].items, error);
    ok = ok && safetensors_commit(&writer, error);
    safetensors_writer_close(&writer);
    free(path);
    seen_free(&after);
    return ok;
}

static bool read_set(const SafetensorsReader *reader, const char *name, HashSet *set,
                     Error *error) {
    StoredTensor tensor;
    if (!safetensors_find(reader, name, &tensor, error))
        return false;
    if (strcmp(reader->kind.text, KIND) != 0 || tensor.dtype != DTYPE_I64)
        return fail_input(error, "%s is damaged, or from a later version of Moxie", reader->path);
    set->count = (size_t)shape_elements(tensor.shape);
    set->items = allocate(set->count, sizeof *set->items);
    return safetensors_read(reader, &tensor, 0, (int64_t)set->count, set->items, error);
}

bool seen_is_recorded(const char *run) {
    return folder_has(run, FILE_NAME);
}

bool seen_read(SeenData *seen, const Recipe *recipe, Error *error) {
    *seen = (SeenData){0};
    const bool is_own = folder_is_run(recipe->out) && seen_is_recorded(recipe->out);
    const char *run = is_own ? recipe->out : recipe->model_weights;
    const char *const *names = is_own ? TENSORS : TENSORS + 2;
    if (!run || !seen_is_recorded(run))
        return true;
    char *path = string_format("%s/%s", run, FILE_NAME);
    SafetensorsReader reader;
    const bool ok = safetensors_open(&reader, path, error) &&
                    read_set(&reader, names[0], &seen->trained, error) &&
                    read_set(&reader, names[1], &seen->held_out, error);
    safetensors_close(&reader);
    free(path);
    return ok;
}

void seen_free(SeenData *seen) {
    free(seen->trained.items);
    free(seen->held_out.items);
    *seen = (SeenData){0};
}
