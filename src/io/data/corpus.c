#include "io/data/corpus.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/bytes.h"
#include "base/text.h"
#include "io/data/prepare.h"
#include "io/data/ranges.h"

// Export and generation use the recipe's chat format, so the dataset must have the same format.
static bool check_chat(Corpus *corpus, const DataContext *context, const IndexedDataset *file,
                       Error *error) {
    const IndexedDataset *first = &corpus->files->tokens;
    const char *name = file->sidecar.chat;
    if (!name != !first->sidecar.chat)
        return name ? fail_mixed_inputs(file->path, first->path, error)
                    : fail_mixed_inputs(first->path, file->path, error);
    if (!name)
        return true;
    const char *setting = context->recipe->data.chat;
    const uint64_t fingerprint = file->sidecar.chat_fingerprint;
    if (!fingerprint)
        setting = chat_name_for_old_dataset(setting, context->tokenizer, name);
    if (!corpus->chat && !(corpus->chat = chat_format_open(setting, context->tokenizer, error)))
        return false;
    const char *wanted = chat_format_name(corpus->chat);
    if (fingerprint ? fingerprint == chat_format_fingerprint(corpus->chat)
                    : strcmp(name, wanted) == 0)
        return true;
    if (chat_name_is_shipped(name) && strcmp(name, wanted) != 0)
        return fail_input(error,
                          "%s was prepared in the chat format %s, not %s; set data.chat=%s, or "
                          "prepare it again",
                          file->path, name, wanted, name);
    return fail_input(error,
                      "%s was prepared with another chat template (%s); set data.chat to that "
                      "template, or prepare it again",
                      file->path, name);
}

// A dataset from Megatron's own tools has no sidecar, so only its ids can reveal a wrong tokenizer.
static bool check_external(const DataContext *context, const IndexedDataset *file, Error *error) {
    const char *name = data_tokenizer_name(context->recipe);
    if (tokenizer_is_bytes(context->tokenizer)) {
        note(context->notes,
             "%s does not say which tokenizer made it; set data.tokenizer to that tokenizer, so "
             "that the model can read and write text",
             file->path);
        return true;
    }
    const int64_t limit = token_type_largest(file->type);
    if (limit < tokenizer_size(context->tokenizer) - 1 && !data_is_version_1(context))
        return fail_input(
            error,
            "%s holds ids up to %lld, but data.tokenizer (%s) has %lld tokens, so it "
            "was made with another tokenizer, or its ids overflowed; prepare it again",
            file->path, (long long)limit, name, (long long)tokenizer_size(context->tokenizer));
    if (file->largest_id >= tokenizer_size(context->tokenizer))
        return fail_input(error,
                          "%s was made with another tokenizer: it has the token id %lld, but "
                          "data.tokenizer (%s) has only %lld tokens",
                          file->path, (long long)file->largest_id, name,
                          (long long)tokenizer_size(context->tokenizer));
    note(context->notes, "%s does not say which tokenizer made it, so it is assumed to be %s",
         file->path, name);
    return true;
}

// Whether the input can be memory-mapped directly, without tokenizing it into the cache.
static bool can_map(const DataContext *context, const InputFile *input, bool maps_text) {
    return input->kind == INPUT_PREPARED ||
           (maps_text && input->kind == INPUT_TEXT && !input->is_compressed && !input->is_encoded &&
            tokenizer_is_bytes(context->tokenizer));
}

// A dataset whose sidecar lists no inputs counts as a single input.
static void add_inputs(Corpus *corpus, Inputs inputs, const IndexedDataset *file) {
    const Sidecar *sidecar = &file->sidecar;
    const size_t count = sidecar->input_count ? sidecar->input_count : 1;
    int64_t first = corpus->documents;
    for (size_t i = 0; i < count; i++) {
        const InputFile *input = &inputs.items[count == inputs.count ? i : 0];
        const int64_t documents = sidecar->input_count ? sidecar->inputs[i] : file->documents;
        if (!documents)
            continue;
        corpus->inputs = grow(corpus->inputs, corpus->input_count, sizeof *corpus->inputs);
        corpus->inputs[corpus->input_count++] =
            (CorpusInput){string_copy(input->path), corpus->count - 1,
                          input->kind == INPUT_PREPARED, (Range){first, documents}, input->format};
        first += documents;
    }
}

// Adds one CorpusFile: a single memory-mapped input, or several inputs tokenized together.
static bool add_file(Corpus *corpus, DataContext *context, Inputs inputs, bool maps_directly,
                     Error *error) {
    corpus->files = grow(corpus->files, corpus->count, sizeof *corpus->files);
    corpus->files[corpus->count] = (CorpusFile){{0}, corpus->size, corpus->documents};
    IndexedDataset *file = &corpus->files[corpus->count++].tokens;
    const InputFile *input = inputs.items;
    const bool ok = !maps_directly ? prepare_cached(file, context, inputs, error)
                    : input->kind == INPUT_TEXT
                        ? indexed_open_bytes(file, context, input->path, error)
                        : indexed_open(file, context, input->path, error);
    const bool is_external = input->kind == INPUT_PREPARED && !file->sidecar.tokenizer;
    if (!ok || (is_external && !check_external(context, file, error)) ||
        !indexed_check_ids(file, context, error))
        return false;
    const int64_t empty = file->sidecar.empty_documents;
    if (empty)
        note(context->notes, "%s: left out %s empty document%s", file->path,
             format_grouped(empty).text, empty > 1 ? "s" : "");
    corpus->path = corpus->files->tokens.path;
    add_inputs(corpus, inputs, file);
    corpus->size += file->size;
    corpus->documents += file->documents;
    return check_chat(corpus, context, file, error);
}

// Adds one item of data.path. Consecutive raw files share a cache entry, as there may be many.
static bool add_item(Corpus *corpus, DataContext *context, const Inputs *inputs, Error *error) {
    enum { MAX_MAPPED_FILES = 4096 }; // over all of data.path; the kernel limits mappings
    const bool maps_text = context->mapped_files + inputs->count <= MAX_MAPPED_FILES;
    context->mapped_files += maps_text ? inputs->count : 0;
    for (size_t first = 0, end = 0; first < inputs->count; first = end) {
        const bool maps_directly = can_map(context, &inputs->items[first], maps_text);
        do
            end++;
        while (end < inputs->count && !maps_directly &&
               !can_map(context, &inputs->items[end], maps_text));
        if (!add_file(corpus, context, (Inputs){inputs->items + first, end - first}, maps_directly,
                      error))
            return false;
    }
    return true;
}

bool corpus_open(Corpus *corpus, DataContext *context, Inputs inputs, Error *error) {
    *corpus = (Corpus){0};
    for (size_t first = 0, end = 0; first < inputs.count; first = end) {
        while (end < inputs.count && inputs.items[end].item == inputs.items[first].item)
            end++;
        if (!add_item(corpus, context, &(Inputs){inputs.items + first, end - first}, error))
            return false;
    }
    return true;
}

void corpus_close(Corpus *corpus) {
    for (size_t i = 0; i < corpus->count; i++)
        indexed_close(&corpus->files[i].tokens);
    for (size_t i = 0; i < corpus->input_count; i++)
        free(corpus->inputs[i].path);
    chat_format_close(corpus->chat);
    free(corpus->inputs);
    free(corpus->files);
    *corpus = (Corpus){0};
}

// Returns the file that contains token `number`, or document `number` if `of_document` is set.
static const CorpusFile *file_with(const Corpus *corpus, int64_t number, bool of_document) {
    const int64_t *key = of_document ? &corpus->files->first_document : &corpus->files->start;
    return &corpus->files[find_last_at_most(key, sizeof(CorpusFile), corpus->count, number)];
}

void corpus_read(const Corpus *corpus, int64_t first, int64_t count, int32_t *tokens) {
    REQUIRE(first >= 0 && first + count <= corpus->size);
    const CorpusFile *file = file_with(corpus, first, false);
    for (int64_t done = 0; done < count; file++) {
        const int64_t at = first + done - file->start,
                      taken = min_i64(count - done, file->tokens.size - at);
        indexed_read(&file->tokens, at, taken, tokens + done);
        done += taken;
    }
}

Range corpus_document(const Corpus *corpus, int64_t document) {
    REQUIRE(document >= 0 && document < corpus->documents);
    const CorpusFile *file = file_with(corpus, document, true);
    const int64_t own = document - file->first_document,
                  start = indexed_document_start(&file->tokens, own);
    return (Range){file->start + start,
                   max_i64(indexed_document_start(&file->tokens, own + 1) - start, 0)};
}

int64_t corpus_document_at(const Corpus *corpus, int64_t position) {
    const CorpusFile *file = file_with(corpus, position, false);
    int64_t low = 0, high = file->tokens.documents;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        *(file->start + indexed_document_start(&file->tokens, middle) <= position ? &low : &high) =
            middle;
    }
    return file->first_document + low;
}

Range corpus_input_tokens(const Corpus *corpus, size_t input) {
    const Range documents = corpus->inputs[input].documents;
    const int64_t first = corpus_document(corpus, documents.first).first,
                  end = range_end(corpus_document(corpus, range_end(documents) - 1));
    return (Range){first, max_i64(end - first, 0)};
}

size_t corpus_input_with(const Corpus *corpus, int64_t document) {
    return find_last_at_most(&corpus->inputs->documents.first, sizeof(CorpusInput),
                             corpus->input_count, document);
}

uint64_t corpus_hash(const Corpus *corpus, Range tokens) {
    enum { BLOCK = 1024, BLOCKS = 4 };
    int32_t block[BLOCK];
    uint64_t hash = (uint64_t)tokens.count;
    for (int64_t i = 0; i < BLOCKS && i * BLOCK < tokens.count; i++) {
        const int64_t at = max_i64(i * BLOCK, (tokens.count - BLOCK) / (BLOCKS - 1) * i),
                      count = min_i64(BLOCK, tokens.count - at);
        corpus_read(corpus, tokens.first + at, count, block);
        hash = XXH3_64bits_withSeed(block, (size_t)count * sizeof *block, hash);
    }
    return hash;
}

void corpus_release(const Corpus *corpus, DataContext *context, int64_t document) {
    enum { MIN_TOKENS = 1 << 19, MAX_RELEASES = 1024 }; // a release walks all of the file's pages
    const int64_t position = corpus_document(corpus, document).first;
    if (llabs(position - context->released_at) < max_i64(MIN_TOKENS, corpus->size / MAX_RELEASES))
        return;
    context->released_at = position;
    for (DatasetFile kind = 0; kind < FILE_SIDECAR; kind++)
        mapping_release(file_with(corpus, document, true)->tokens.maps[kind]);
}

const unsigned char *corpus_mask(const Corpus *corpus, int64_t document) {
    const CorpusFile *file = file_with(corpus, document, true);
    return file->tokens.maps[FILE_MASK].bytes +
           indexed_document_start(&file->tokens, document - file->first_document);
}

bool corpus_continues(const Corpus *corpus, int64_t document) {
    return corpus->chat && document < corpus->documents &&
           corpus_document(corpus, document).count &&
           *corpus_mask(corpus, document) & MASK_CONTINUES;
}

bool corpus_next_reply(const Corpus *corpus, int64_t document, Range *turns) {
    const Range all = corpus_document(corpus, document);
    const unsigned char *mask = corpus_mask(corpus, document);
    for (int64_t count = turns->count + 1; count <= all.count; count++) {
        if (mask[count - 1] & MASK_TARGET && (count == all.count || !mask[count])) {
            *turns = (Range){all.first, count};
            return true;
        }
    }
    return false;
}

uint64_t corpus_fingerprint(const Corpus *corpus, DataContext *context) {
    enum { BLOCK = 1 << 16, MAX_BLOCKS = 1024, FEW_BLOCKS = 64 };
    int32_t *tokens = allocate(BLOCK, sizeof *tokens);
    // A large corpus is sampled sparsely for speed. With the byte tokenizer it is not, so that the
    // hashes of existing runs still match.
    const bool takes_few =
        corpus->size > (int64_t)BLOCK * MAX_BLOCKS && !tokenizer_is_bytes(context->tokenizer);
    const int64_t step =
        max_i64(BLOCK, ceil_div(corpus->size, takes_few ? FEW_BLOCKS : MAX_BLOCKS));
    uint64_t hash = (uint64_t)corpus->size;
    for (int64_t first = 0; first < corpus->size; first += step) {
        const int64_t count = min_i64(BLOCK, corpus->size - first);
        corpus_read(corpus, first, count, tokens);
        hash = XXH3_64bits_withSeed(tokens, (size_t)count * sizeof *tokens, hash);
        mapping_release(file_with(corpus, first, false)->tokens.maps[FILE_BIN]);
        data_report_progress(context, "sampling", corpus->path, first, corpus->size);
    }
    free(tokens);
    return hash;
}

uint64_t corpus_document_fingerprint(const Corpus *corpus, DataContext *context) {
    enum { MAX_DOCUMENTS = 1 << 16 };
    uint64_t hash = (uint64_t)corpus->documents;
    for (int64_t i = 0; i < corpus->documents; i += ceil_div(corpus->documents, MAX_DOCUMENTS)) {
        const Range document = corpus_document(corpus, i);
        hash = XXH3_64bits_withSeed(&document, sizeof document, hash);
        if (corpus->chat)
            hash = XXH3_64bits_withSeed(corpus_mask(corpus, i), (size_t)document.count, hash);
        corpus_release(corpus, context, i);
        data_report_progress(context, "sampling", corpus->path, i, corpus->documents);
    }
    return hash;
}

// The documents from an input's first one to the end of the raw file or dataset that contains it.
typedef struct {
    uint64_t hash; // the hash of the first document
    const Corpus *corpus;
    const CorpusInput *input;
    Range documents;
    bool is_whole; // the documents are an entire file or dataset
} DocumentRun;

static int compare_runs(const void *first, const void *second) {
    const DocumentRun *a = first, *b = second;
    return (a->hash > b->hash) - (a->hash < b->hash);
}

static uint64_t hash_document(const DocumentRun *run, int64_t offset) {
    return corpus_hash(run->corpus, corpus_document(run->corpus, run->documents.first + offset));
}

// Whether `dataset` starts with all of `whole`, or is a prefix of it. One short shared file, such
// as a license header, does not count.
static bool repeats(const DocumentRun *dataset, const DocumentRun *whole) {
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
        if (hash_document(dataset, i) != hash_document(whole, i))
            return false;
    }
    return true;
}

// Copies of a file in one format were found earlier, by their bytes.
static bool has_same_rows(const DocumentRun *a, const DocumentRun *b) {
    bool same = !a->input->is_prepared && !b->input->is_prepared &&
                a->input->format != b->input->format && a->documents.count == b->documents.count;
    for (int64_t i = a->documents.count - 1; same && i > 0; i--)
        same = hash_document(a, i) == hash_document(b, i);
    return same;
}

// Adds a DocumentRun for each input. In a very large dataset, only the first input gets one.
static void add_runs(Bytes *runs, const Corpus *corpus, DataContext *context) {
    enum { MAX_TOKENS_SEARCHED = 1 << 28 };
    for (const CorpusInput *in = corpus->inputs; in < corpus->inputs + corpus->input_count; in++) {
        const CorpusFile *file = &corpus->files[in->file];
        DocumentRun run = {0, corpus, in, in->documents,
                           !in->is_prepared || in->documents.first == file->first_document};
        if (!run.is_whole && file->tokens.size > MAX_TOKENS_SEARCHED)
            continue;
        if (in->is_prepared)
            run.documents.count =
                file->first_document + file->tokens.documents - in->documents.first;
        run.hash = hash_document(&run, 0);
        bytes_append(runs, &run, sizeof run);
        data_report_progress(context, "comparing", in->path, 0, 0);
    }
}

bool check_no_repeated_dataset(const Corpus *const *corpora, size_t count, DataContext *context,
                               Error *error) {
    size_t files = 0;
    bool has_prepared = false, mixes_formats = false;
    for (size_t c = 0; c < count; c++) {
        files += corpora[c]->count;
        for (size_t i = 0; i < corpora[c]->input_count; i++) {
            has_prepared |= corpora[c]->inputs[i].is_prepared;
            mixes_formats |= corpora[c]->inputs[i].format != corpora[0]->inputs->format;
        }
    }
    if (!(mixes_formats || (has_prepared && files > 1)) || data_is_version_1(context))
        return true;
    Bytes all = {0};
    bytes_reserve(&all, 0);
    for (size_t i = 0; i < count; i++)
        add_runs(&all, corpora[i], context);
    DocumentRun *start = (void *)all.data, *end = start + all.size / sizeof *start;
    qsort(start, (size_t)(end - start), sizeof *start, compare_runs);
    bool ok = true;
    for (const DocumentRun *a = start, *first = start; ok && a < end; a++) {
        first = first->hash == a->hash ? first : a;
        for (const DocumentRun *b = first;
             ok && a->input->is_prepared && b < end && b->hash == a->hash; b++)
            ok = !repeats(a, b) ||
                 fail_input(error,
                            "the dataset %s has the same documents as %s, so they would be read "
                            "twice; name only one of the two",
                            a->input->path, b->input->path);
        for (const DocumentRun *b = first;
             ok && a->input->format != ROWS_JSON_LINES && b < end && b->hash == a->hash; b++)
            ok = !has_same_rows(a, b) ||
                 fail_input(error,
                            "%s has the same rows as %s, so they would be read twice; name only "
                            "one of the two, or give a pattern that matches one format",
                            a->input->path, b->input->path);
    }
    bytes_free(&all);
    return ok;
}
