#include "io/data/corpus.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/text.h"
#include "io/data/mapping.h"
#include "io/data/prepare.h"

// A run's recipe tells exporting and generating the format, so it must be that of the data.
static bool check_chat(Corpus *corpus, const DataContext *data_context, const TokenFile *file,
                       Error *error) {
    const TokenFile *first = &corpus->files->tokens;
    const char *name = file->sidecar.chat;
    if (!name != !first->sidecar.chat)
        return name ? refuse_mixture(file->path, first->path, error)
                    : refuse_mixture(first->path, file->path, error);
    if (!name)
        return true;
    corpus->chat =
        chat_format_find(data_context->recipe->data.chat, data_context->tokenizer, error);
    return corpus->chat && (strcmp(name, chat_format_name(corpus->chat)) == 0 ||
                            fail_input(error,
                                       "%s was prepared in the chat format %s, not %s; set "
                                       "data.chat=%s, or prepare it again",
                                       file->path, name, chat_format_name(corpus->chat), name));
}

// Only the ids can tell which tokenizer made a dataset of Megatron's own.
static bool check_foreign(const DataContext *data_context, const TokenFile *file, Error *error) {
    const char *name = data_context_tokenizer_name(data_context);
    if (tokenizer_is_bytes(data_context->tokenizer)) {
        note(data_context->notes,
             "%s does not say which tokenizer made it; name that in data.tokenizer, "
             "so that the model can read and write text",
             file->path);
        return true;
    }
    const int64_t most = token_type_largest(file->type);
    if (most < tokenizer_size(data_context->tokenizer) - 1 && !data_is_version_1(data_context))
        return fail_input(
            error,
            "%s holds ids up to %lld, but data.tokenizer (%s) has %lld tokens, so it "
            "was made with another tokenizer, or its ids overflowed; prepare it again",
            file->path, (long long)most, name, (long long)tokenizer_size(data_context->tokenizer));
    if (file->largest_id >= tokenizer_size(data_context->tokenizer))
        return fail_input(error,
                          "%s was made with another tokenizer: it has the token id %lld, but "
                          "data.tokenizer (%s) has only %lld tokens",
                          file->path, (long long)file->largest_id, name,
                          (long long)tokenizer_size(data_context->tokenizer));
    note(data_context->notes, "%s does not say which tokenizer made it, so it is taken to be %s",
         file->path, name);
    return true;
}

static bool is_its_own_tokens(const DataContext *data_context, const Input *input) {
    return input->kind == INPUT_TEXT && !input->is_compressed && !input->is_encoded &&
           tokenizer_is_bytes(data_context->tokenizer);
}

// Whether it is mapped as it is.
static bool is_ready(const DataContext *data_context, const Input *input, bool maps_text) {
    return input->kind == INPUT_PREPARED || (maps_text && is_its_own_tokens(data_context, input));
}

// A dataset that does not list its inputs is one.
static void add_inputs(Corpus *corpus, Inputs inputs, const TokenFile *file) {
    const Sidecar *sidecar = &file->sidecar;
    const size_t count = sidecar->input_count ? sidecar->input_count : 1;
    int64_t first = corpus->documents;
    for (size_t i = 0; i < count; i++) {
        const Input *input = &inputs.items[count == inputs.count ? i : 0];
        const int64_t documents = sidecar->input_count ? sidecar->inputs[i] : file->documents;
        if (!documents)
            continue;
        corpus->inputs = grow(corpus->inputs, corpus->input_count, sizeof *corpus->inputs);
        corpus->inputs[corpus->input_count++] =
            (CorpusInput){string_copy(input->path), corpus->count - 1,
                          input->kind == INPUT_PREPARED, (Range){first, documents}};
        first += documents;
    }
}

// One input that is ready, or any number that are not.
static bool add_file(Corpus *corpus, DataContext *data_context, Inputs inputs, bool are_ready,
                     Error *error) {
    corpus->files = grow(corpus->files, corpus->count, sizeof *corpus->files);
    corpus->files[corpus->count] = (CorpusFile){{0}, corpus->size, corpus->documents};
    TokenFile *file = &corpus->files[corpus->count++].tokens;
    const Input *input = inputs.items;
    const bool ok = !are_ready ? prepare_cached(file, data_context, inputs, error)
                    : input->kind == INPUT_TEXT
                        ? token_file_open_bytes(file, data_context, input->path, error)
                        : token_file_open(file, data_context, input->path, error);
    const bool is_foreign = input->kind == INPUT_PREPARED && !file->sidecar.tokenizer;
    if (!ok || (is_foreign && !check_foreign(data_context, file, error)) ||
        !token_file_check_ids(file, data_context, error))
        return false;
    const int64_t empty = file->sidecar.empty_documents;
    if (empty)
        note(data_context->notes, "%s: left out %s empty document%s", file->path,
             format_grouped(empty).text, empty > 1 ? "s" : "");
    add_inputs(corpus, inputs, file);
    corpus->size += file->size;
    corpus->documents += file->documents;
    return check_chat(corpus, data_context, file, error);
}

// Files that follow each other share an entry of the cache, since a folder may have very many.
static bool add_item(Corpus *corpus, DataContext *data_context, const Inputs *inputs,
                     Error *error) {
    enum { MAX_MAPPED_FILES = 4096 }; // of all of data.path, since a process has few mappings
    const bool maps_text = data_context->mapped_files + inputs->count <= MAX_MAPPED_FILES;
    data_context->mapped_files += maps_text ? inputs->count : 0;
    for (size_t first = 0, end = 0; first < inputs->count; first = end) {
        const bool ready = is_ready(data_context, &inputs->items[first], maps_text);
        do
            end++;
        while (end < inputs->count && !ready &&
               !is_ready(data_context, &inputs->items[end], maps_text));
        if (!add_file(corpus, data_context, (Inputs){inputs->items + first, end - first}, ready,
                      error))
            return false;
    }
    return true;
}

bool corpus_open(Corpus *corpus, DataContext *data_context, Inputs inputs, Error *error) {
    *corpus = (Corpus){0};
    for (size_t first = 0, end = 0; first < inputs.count; first = end) {
        while (end < inputs.count && inputs.items[end].item == inputs.items[first].item)
            end++;
        if (!add_item(corpus, data_context, &(Inputs){inputs.items + first, end - first}, error))
            return false;
    }
    return true;
}

void corpus_close(Corpus *corpus) {
    for (size_t i = 0; i < corpus->count; i++)
        token_file_close(&corpus->files[i].tokens);
    for (size_t i = 0; i < corpus->input_count; i++)
        free(corpus->inputs[i].path);
    free(corpus->inputs);
    free(corpus->files);
    *corpus = (Corpus){0};
}

// The file that has that token, or that document.
static const CorpusFile *file_with(const Corpus *corpus, int64_t number, bool of_document) {
    size_t low = 0, high = corpus->count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        const CorpusFile *file = &corpus->files[middle];
        *((of_document ? file->first_document : file->start) <= number ? &low : &high) = middle;
    }
    return &corpus->files[low];
}

void corpus_read(const Corpus *corpus, int64_t first, int64_t count, int32_t *tokens) {
    REQUIRE(first >= 0 && first + count <= corpus->size);
    const CorpusFile *file = file_with(corpus, first, false);
    for (int64_t done = 0; done < count; file++) {
        const int64_t at = first + done - file->start,
                      taken = min_i64(count - done, file->tokens.size - at);
        token_file_read(&file->tokens, at, taken, tokens + done);
        done += taken;
    }
}

Range corpus_document(const Corpus *corpus, int64_t document) {
    REQUIRE(document >= 0 && document < corpus->documents);
    const CorpusFile *file = file_with(corpus, document, true);
    const int64_t own = document - file->first_document,
                  start = token_file_document_start(&file->tokens, own);
    return (Range){file->start + start,
                   max_i64(token_file_document_start(&file->tokens, own + 1) - start, 0)};
}

int64_t corpus_document_at(const Corpus *corpus, int64_t place) {
    const CorpusFile *file = file_with(corpus, place, false);
    int64_t low = 0, high = file->tokens.documents;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        *(file->start + token_file_document_start(&file->tokens, middle) <= place ? &low : &high) =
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
    size_t low = 0, high = corpus->input_count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(corpus->inputs[middle].documents.first <= document ? &low : &high) = middle;
    }
    return low;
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

void corpus_release(const Corpus *corpus, int64_t document) {
    mapping_release(file_with(corpus, document, true)->tokens.maps[FILE_BIN]);
}

const unsigned char *corpus_mask(const Corpus *corpus, int64_t document) {
    const CorpusFile *file = file_with(corpus, document, true);
    return file->tokens.maps[FILE_MASK].bytes +
           token_file_document_start(&file->tokens, document - file->first_document);
}

uint64_t corpus_fingerprint(const Corpus *corpus, DataContext *data_context) {
    enum { BLOCK = 1 << 16, MAX_BLOCKS = 1024, FEW_BLOCKS = 64 };
    int32_t *tokens = allocate(BLOCK, sizeof *tokens);
    // Every rank samples each part of a blend. Stored runs on bytes hold the larger sample's hash.
    const bool takes_few =
        corpus->size > (int64_t)BLOCK * MAX_BLOCKS && !tokenizer_is_bytes(data_context->tokenizer);
    const int64_t step =
        max_i64(BLOCK, ceil_div(corpus->size, takes_few ? FEW_BLOCKS : MAX_BLOCKS));
    uint64_t hash = (uint64_t)corpus->size;
    for (int64_t first = 0; first < corpus->size; first += step) {
        const int64_t count = min_i64(BLOCK, corpus->size - first);
        corpus_read(corpus, first, count, tokens);
        hash = XXH3_64bits_withSeed(tokens, (size_t)count * sizeof *tokens, hash);
        mapping_release(file_with(corpus, first, false)->tokens.maps[FILE_BIN]);
        data_report_progress(data_context, "sampling", corpus->files->tokens.path, first,
                             corpus->size);
    }
    free(tokens);
    return hash;
}

uint64_t corpus_document_fingerprint(const Corpus *corpus, DataContext *data_context) {
    enum { MAX_DOCUMENTS = 1 << 16 };
    uint64_t hash = (uint64_t)corpus->documents;
    for (int64_t i = 0; i < corpus->documents; i += ceil_div(corpus->documents, MAX_DOCUMENTS)) {
        const Range document = corpus_document(corpus, i);
        hash = XXH3_64bits_withSeed(&document, sizeof document, hash);
        if (corpus->chat)
            hash = XXH3_64bits_withSeed(corpus_mask(corpus, i), (size_t)document.count, hash);
        data_report_progress(data_context, "sampling", corpus->files->tokens.path, i,
                             corpus->documents);
    }
    return hash;
}
