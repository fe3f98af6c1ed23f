#include "data/corpus.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <xxhash.h>

#include "data/prepare.h"

static bool adopt_chat(Corpus *corpus, const Intake *intake, const TokenFile *file, Error *error) {
    const TokenFile *first = &corpus->files->tokens;
    const char *name = file->sidecar.chat, *wanted = intake->recipe->data.chat;
    if (!name != !first->sidecar.chat)
        return name ? refuse_mixture(file->path, first->path, error)
                    : refuse_mixture(first->path, file->path, error);
    if (!name)
        return true;
    const ChatFormat *own = chat_format_find(name, intake->tokenizer, error);
    if (own && !corpus->chat)
        corpus->chat = strcasecmp(wanted, "auto") == 0
                           ? own
                           : chat_format_find(wanted, intake->tokenizer, error);
    if (!own || !corpus->chat)
        return fail_within(error, "%s", file->path);
    return own == corpus->chat ||
           fail_input(error,
                      "%s was prepared in the chat format %s, not %s; set data.chat to that, or "
                      "prepare it again",
                      file->path, name, chat_format_name(corpus->chat));
}

static bool is_ready(const Intake *intake, const Input *input) {
    return input->kind == INPUT_PREPARED || (input->kind == INPUT_TEXT && !input->is_compressed &&
                                             tokenizer_is_bytes(intake->tokenizer));
}

// One input that is ready, or any number that are not.
static bool add_file(Corpus *corpus, Intake *intake, Inputs inputs, Error *error) {
    corpus->files = reallocate(corpus->files, corpus->count + 1, sizeof *corpus->files);
    corpus->files[corpus->count] = (CorpusFile){{0}, corpus->size, corpus->documents};
    TokenFile *file = &corpus->files[corpus->count++].tokens;
    const Input *input = inputs.items;
    const bool ok = !is_ready(intake, input) ? prepare_cached(file, intake, inputs, error)
                    : input->kind == INPUT_TEXT
                        ? token_file_open_bytes(file, intake, input->path, error)
                        : token_file_open(file, intake, input->path, error);
    if (!ok || !intake_check_id(intake, file->path, file->largest_id, error))
        return false;
    if (input->kind == INPUT_PREPARED && !file->sidecar.tokenizer)
        note(intake->notes,
             "%s does not say which tokenizer made it, so it is taken to be data.tokenizer (%s)",
             file->path, intake_tokenizer_name(intake));
    note_empty_documents(intake, file->path, file->sidecar.empty_documents);
    corpus->size += file->size;
    corpus->documents += file->documents;
    return adopt_chat(corpus, intake, file, error);
}

// Files that follow each other share an entry of the cache, since a folder may have very many.
static bool add_item(Corpus *corpus, Intake *intake, const Inputs *inputs, Error *error) {
    for (size_t first = 0, end = 0; first < inputs->count; first = end) {
        do
            corpus->has_fields |= inputs->items[end++].kind == INPUT_DOCUMENTS;
        while (end < inputs->count && !is_ready(intake, &inputs->items[first]) &&
               !is_ready(intake, &inputs->items[end]));
        if (!add_file(corpus, intake, (Inputs){inputs->items + first, end - first}, error))
            return false;
    }
    return true;
}

bool corpus_open(Corpus *corpus, Intake *intake, Stretch items, Error *error) {
    *corpus = (Corpus){0};
    char *const *paths = intake->recipe->data.path.items + items.first;
    Inputs *inputs = allocate((size_t)items.count, sizeof *inputs);
    bool ok = true;
    for (int64_t i = 0; ok && i < items.count; i++) // all are looked at before any slow work
        ok = inputs_add(&inputs[i], intake, paths[i], NULL, error);
    for (int64_t i = 0; i < items.count; i++) {
        ok = ok && add_item(corpus, intake, &inputs[i], error);
        inputs_free(&inputs[i]);
    }
    free(inputs);
    return ok || fail_within(error, "data.path");
}

void corpus_close(Corpus *corpus) {
    for (size_t i = 0; i < corpus->count; i++)
        token_file_close(&corpus->files[i].tokens);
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

Stretch corpus_document(const Corpus *corpus, int64_t document) {
    REQUIRE(document >= 0 && document < corpus->documents);
    const CorpusFile *file = file_with(corpus, document, true);
    const int64_t own = document - file->first_document,
                  start = token_file_document_start(&file->tokens, own);
    return (Stretch){file->start + start,
                     token_file_document_start(&file->tokens, own + 1) - start};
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

const unsigned char *corpus_mask(const Corpus *corpus, int64_t document) {
    const CorpusFile *file = file_with(corpus, document, true);
    return file->tokens.maps[FILE_MASK].bytes +
           token_file_document_start(&file->tokens, document - file->first_document);
}

uint64_t corpus_fingerprint(const Corpus *corpus, Intake *intake) {
    enum { BLOCK = 1 << 16, MOST_BLOCKS = 1024 };
    int32_t *tokens = allocate(BLOCK, sizeof *tokens);
    const int64_t step = max_i64(BLOCK, ceil_div(corpus->size, MOST_BLOCKS));
    uint64_t hash = (uint64_t)corpus->size;
    for (int64_t first = 0; first < corpus->size; first += step) {
        const int64_t count = min_i64(BLOCK, corpus->size - first);
        corpus_read(corpus, first, count, tokens);
        hash = XXH3_64bits_withSeed(tokens, (size_t)count * sizeof *tokens, hash);
        intake_report(intake, "sampling", corpus->files->tokens.path, first, corpus->size);
    }
    free(tokens);
    return hash;
}

uint64_t corpus_document_fingerprint(const Corpus *corpus, Intake *intake) {
    enum { MOST_DOCUMENTS = 1 << 16 };
    uint64_t hash = (uint64_t)corpus->documents;
    for (int64_t i = 0; i < corpus->documents; i += ceil_div(corpus->documents, MOST_DOCUMENTS)) {
        const Stretch document = corpus_document(corpus, i);
        hash = XXH3_64bits_withSeed(&document, sizeof document, hash);
        if (corpus->chat)
            hash = XXH3_64bits_withSeed(corpus_mask(corpus, i), (size_t)document.count, hash);
        intake_report(intake, "sampling", corpus->files->tokens.path, i, corpus->documents);
    }
    return hash;
}
