#include "io/data/duplicates.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "io/data/cache.h"
#include "io/data/stream.h"

typedef struct {
    Input *input;
    uint64_t key;
    size_t order;
    const Input *original; // NULL unless this is a duplicate
} File;

static int compare_files(const void *first, const void *second) {
    const File *a = first, *b = second;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key)
                            : (a->order > b->order) - (a->order < b->order);
}

static void mark_equal_keys(File *files, size_t count) {
    qsort(files, count, sizeof *files, compare_files);
    for (size_t i = 1, first = 0; i < count; i++) {
        if (files[i].key != files[first].key)
            first = i;
        else if (!files[i].original)
            files[i].original = files[first].input;
    }
}

// The same for each name of a file, and for each link to it.
static uint64_t identity_of(const File *file) {
    const Input *input = file->input;
    char *path = input->kind == INPUT_PREPARED ? dataset_file_path(input->path, FILE_BIN)
                                               : string_copy(input->path);
    struct stat s;
    const bool exists = stat(path, &s) == 0;
    free(path);
    if (!exists)
        return file->order;
    const uint64_t facts[] = {s.st_dev, s.st_ino, (uint64_t)s.st_size, input->head_hash};
    return XXH3_64bits(facts, sizeof facts);
}

static bool hash_content(DataContext *data_context, const void *context, uint64_t *hash,
                         Error *error) {
    const Input *input = context;
    XXH3_state_t *state = XXH3_createState();
    REQUIRE(state);
    XXH3_64bits_reset(state);
    Bytes block = {0};
    Stream *stream = stream_open(input->path, input->is_encoded, error);
    bool ok = stream;
    while (ok && !stream_has_ended(stream) && (ok = stream_fill(stream, &block, 1, error))) {
        XXH3_64bits_update(state, block.data, block.size);
        block.size = 0;
        data_report_progress(data_context, "comparing", input->path, stream_position(stream),
                             input->size);
    }
    *hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    bytes_free(&block);
    stream_close(stream);
    return ok;
}

// Only files that begin alike are read through.
static bool mark_equal_content(File *files, size_t count, DataContext *data_context, Error *error) {
    for (File *file = files; file < files + count; file++) {
        const bool is_compared = !file->original && file->input->kind != INPUT_PREPARED;
        file->key = is_compared ? file->input->head_hash : file->order;
    }
    qsort(files, count, sizeof *files, compare_files);
    uint64_t previous = 0;
    for (size_t i = 0; i < count; i++) {
        Input *input = files[i].input;
        const uint64_t head = files[i].key;
        const bool is_shared =
            (i && head == previous) || (i + 1 < count && head == files[i + 1].key);
        const Measurement content = {
            ".hash", {&input->path, 1}, hash_content, input, .variant = 1 + input->is_encoded};
        if (is_shared && !input->is_short &&
            !cache_measure(data_context, &content, &files[i].key, error))
            return false;
        previous = head;
    }
    mark_equal_keys(files, count);
    return true;
}

// `files` are those of the set, in order.
static bool report_set(const FileSets *sets, const FileSet *set, const File *files,
                       const DataContext *data_context, Error *error) {
    const File *first = NULL;
    size_t count = 0;
    for (const File *file = files; file < files + set->inputs.count; file++) {
        if (file->original && !count++)
            first = file;
    }
    if (count == set->inputs.count && first && set < sets->items + sets->training_count)
        return fail_input(error,
                          "data.path: %s has the same content as %s, which is held out or in "
                          "another part of the blend; name it only once",
                          first->input->path, first->original->path);
    if (count == 1)
        note(data_context->notes, "passed over %s, as it has the same content as %s",
             first->input->path, first->original->path);
    else if (count)
        note(data_context->notes, "passed over %zu files that repeat others, as %s does %s", count,
             first->input->path, first->original->path);
    return true;
}

// The held-out sets come first.
static FileSet *set_in_turn(const FileSets *sets, size_t turn) {
    return &sets->items[(sets->training_count + turn) % sets->count];
}

static void remove_marked(FileSets *sets, const File *file) {
    for (size_t turn = 0; turn < sets->count; turn++) {
        Inputs *inputs = &set_in_turn(sets, turn)->inputs;
        size_t kept = 0;
        for (size_t i = 0; i < inputs->count; i++) {
            if (file++->original)
                free(inputs->items[i].path);
            else
                inputs->items[kept++] = inputs->items[i];
        }
        inputs->count = kept;
    }
    size_t kept = 0;
    for (size_t i = 0; i < sets->count; i++) {
        if (sets->items[i].inputs.count)
            sets->items[kept++] = sets->items[i];
        else
            inputs_free(&sets->items[i].inputs);
    }
    sets->count = kept;
}

bool remove_duplicate_files(FileSets *sets, DataContext *data_context, Error *error) {
    size_t count = 0;
    for (size_t i = 0; i < sets->count; i++)
        count += sets->items[i].inputs.count;
    File *files = allocate(count, sizeof *files);
    for (size_t turn = 0, order = 0; turn < sets->count; turn++) {
        const Inputs *inputs = &set_in_turn(sets, turn)->inputs;
        for (size_t i = 0; i < inputs->count; i++, order++) {
            files[order] = (File){&inputs->items[i], .order = order};
            files[order].key = identity_of(&files[order]);
            data_report_progress(data_context, "looking at", inputs->items[i].path, 0, 0);
        }
    }
    mark_equal_keys(files, count);
    bool ok = mark_equal_content(files, count, data_context, error);
    for (size_t i = 0; i < count; i++)
        files[i].key = 0;
    qsort(files, count, sizeof *files, compare_files);
    for (size_t turn = 0, first = 0; ok && turn < sets->count; turn++) {
        const FileSet *set = set_in_turn(sets, turn);
        ok = report_set(sets, set, files + first, data_context, error);
        first += set->inputs.count;
    }
    if (ok)
        remove_marked(sets, files);
    free(files);
    return ok;
}

// Documents from the start of an input: a raw file's, or those to the end of a prepared dataset.
typedef struct {
    uint64_t hash; // of the first
    const Corpus *corpus;
    const CorpusInput *input;
    Range documents;
    bool is_whole; // it is all of a file or of a dataset
} Opening;

static int compare_openings(const void *first, const void *second) {
    const Opening *a = first, *b = second;
    return (a->hash > b->hash) - (a->hash < b->hash);
}

static uint64_t hash_at(const Opening *opening, int64_t offset) {
    return corpus_hash(opening->corpus,
                       corpus_document(opening->corpus, opening->documents.first + offset));
}

// Whether the dataset has all of `whole`, or is the start of it. One short file that two corpora
// share, such as a header, is no sign of that.
static bool repeats(const Opening *dataset, const Opening *whole) {
    enum { SAMPLES = 64, SHORT_DOCUMENT = 4096 };
    const int64_t count = min_i64(dataset->documents.count, whole->documents.count);
    const bool is_all_of_dataset = dataset->is_whole && count == dataset->documents.count;
    if (!whole->is_whole ||
        (dataset->corpus == whole->corpus && dataset->input->file == whole->input->file))
        return false;
    if (!is_all_of_dataset &&
        (count < whole->documents.count ||
         (count == 1 &&
          corpus_document(whole->corpus, whole->documents.first).count < SHORT_DOCUMENT)))
        return false;
    for (int64_t i = count - 1; i > 0; i -= ceil_div(count, SAMPLES)) {
        if (hash_at(dataset, i) != hash_at(whole, i))
            return false;
    }
    return true;
}

// Of a large dataset only the very start is looked at.
static void add_openings(Bytes *openings, const Corpus *corpus, DataContext *data_context) {
    enum { MAX_TOKENS_SEARCHED = 1 << 28 };
    for (const CorpusInput *in = corpus->inputs; in < corpus->inputs + corpus->input_count; in++) {
        const CorpusFile *file = &corpus->files[in->file];
        Opening opening = {0, corpus, in, in->documents,
                           !in->is_prepared || in->documents.first == file->first_document};
        if (!opening.is_whole && file->tokens.size > MAX_TOKENS_SEARCHED)
            continue;
        if (in->is_prepared)
            opening.documents.count =
                file->first_document + file->tokens.documents - in->documents.first;
        opening.hash = hash_at(&opening, 0);
        bytes_append(openings, &opening, sizeof opening);
        data_report_progress(data_context, "comparing", in->path, 0, 0);
    }
}

bool check_prepared_once(const Part *parts, size_t count, DataContext *data_context, Error *error) {
    size_t files = 0;
    bool has_prepared = false;
    for (const Part *part = parts; part < parts + count; part++) {
        files += part->corpus.count;
        for (size_t i = 0; i < part->corpus.input_count; i++)
            has_prepared |= part->corpus.inputs[i].is_prepared;
    }
    if (!has_prepared || files < 2 || data_is_version_1(data_context))
        return true;
    Bytes all = {0};
    bytes_reserve(&all, 0);
    for (size_t i = 0; i < count; i++)
        add_openings(&all, &parts[i].corpus, data_context);
    Opening *start = (void *)all.data, *end = start + all.size / sizeof *start;
    qsort(start, (size_t)(end - start), sizeof *start, compare_openings);
    bool ok = true;
    for (const Opening *a = start, *first = start; ok && a < end; a++) {
        first = first->hash == a->hash ? first : a;
        for (const Opening *b = first; ok && a->input->is_prepared && b < end && b->hash == a->hash;
             b++)
            ok = !repeats(a, b) ||
                 fail_input(error,
                            "the dataset %s has the same documents as %s, so they would be read "
                            "twice; name only one of the two",
                            a->input->path, b->input->path);
    }
    bytes_free(&all);
    return ok;
}
