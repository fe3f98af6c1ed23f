#include "io/data/tokenize.h"

#include <ctype.h>
#include <pthread.h>
#include <string.h>

#include "base/host.h"
#include "base/text.h"
#include "io/data/json_lines.h"
#include "io/data/rows.h"

enum { CHUNK = 1 << 18, MAX_TEXT_CHUNK = 1 << 24, MARGIN = 512, MAX_ATTEMPTS = 64 };

// A piece of a file that can be tokenized independently. Its boundaries depend only on the content.
typedef struct {
    const InputFile *input; // NULL after the last chunk
    Bytes text;             // for rows, this holds whole lines of JSON
    int64_t first_line;
    bool ends_file;
    int64_t progress; // bytes read so far, over all files
} TextChunk;

typedef struct {
    Inputs remaining;
    Encoder *encoder;
    InputStream *stream; // reads the first input in `remaining`, if that is plain text
    RowReader rows;      // reads it otherwise
    Bytes unread;
    int64_t line, finished_bytes;
    int64_t forced_cuts; // cuts in text that had no safe boundary
} Chunker;

static size_t character_start(const char *text, size_t at) {
    for (int steps = 0; steps < 3 && (text[at] & 0xC0) == 0x80; steps++)
        at--;
    return at;
}

// Whether the pre-tokenizers of GPT-2, GLM, DeepSeek and Kimi all start a word here: at the space
// after a word, at punctuation after a letter, or at the start of a line.
static bool may_start_word(const char *at) {
    const unsigned char before = (unsigned char)at[-1], next = (unsigned char)*at;
    if (isspace(before))
        return before == '\n' && !isspace(next);
    return next == ' ' || (isalpha(before) && ispunct(next) && next != '\'') ||
           bytes_start_with(at, 3, "。") || bytes_start_with(at, 3, "，");
}

// Whether the text around `cut` gives the same tokens when it is split there. may_start_word() is
// not enough, since this tokenizer may have another regex, or an added token may span the cut.
static bool cut_changes_nothing(Encoder *encoder, const char *text, size_t cut) {
    const size_t first = character_start(text, cut - MARGIN),
                 end = character_start(text, cut + MARGIN);
    Tokens whole = {0}, halves = {0};
    Error unused; // an encoding error is reported later, from the chunk itself
    const bool encoded = encoder_encode(encoder, text + first, end - first, &whole, &unused) &&
                         encoder_encode(encoder, text + first, cut - first, &halves, &unused) &&
                         encoder_encode(encoder, text + cut, end - cut, &halves, &unused);
    const bool same =
        !encoded ||
        (whole.count == halves.count &&
         (!whole.count || !memcmp(whole.ids, halves.ids, whole.count * sizeof(int32_t))));
    tokens_free(&whole);
    tokens_free(&halves);
    return same;
}

// Returns the size of the next chunk, or 0 if more text is needed.
static size_t cut_text(Chunker *chunker) {
    const Bytes *text = &chunker->unread;
    if (tokenizer_is_bytes(encoder_tokenizer(chunker->encoder)))
        return text->size;
    const size_t last = text->size - MARGIN - 1;
    int attempts = 0;
    for (size_t cut = last; cut > 2 * MARGIN && attempts < MAX_ATTEMPTS; cut--) {
        if (!may_start_word(text->data + cut))
            continue;
        if (cut_changes_nothing(chunker->encoder, text->data, cut))
            return cut;
        attempts++;
    }
    if (text->size < MAX_TEXT_CHUNK)
        return 0;
    chunker->forced_cuts++;
    return character_start(text->data, last);
}

static bool read_text(Chunker *chunker, TextChunk *chunk, Error *error) {
    if (!chunker->stream) {
        const bool keeps_raw_bytes =
            !chunk->input->is_encoded && tokenizer_is_bytes(encoder_tokenizer(chunker->encoder));
        chunker->stream = stream_open(chunk->input->path, !keeps_raw_bytes, error);
        chunker->line = 1;
        if (!chunker->stream)
            return false;
    }
    size_t cut = 0;
    chunk->ends_file = false;
    for (size_t size = CHUNK; !cut && !chunk->ends_file; size *= 2) {
        if (!stream_fill(chunker->stream, &chunker->unread, size, error))
            return false;
        chunk->ends_file = chunker->stream->has_ended;
        cut = chunk->ends_file ? chunker->unread.size : cut_text(chunker);
    }
    chunk->text.size = 0;
    bytes_append(&chunk->text, chunker->unread.data, cut);
    bytes_drop(&chunker->unread, cut);
    chunk->first_line = chunker->line;
    chunk->progress = chunker->finished_bytes + chunker->stream->position;
    chunker->line += count_newlines(&chunk->text);
    return true;
}

static bool read_rows(Chunker *chunker, TextChunk *chunk, Error *error) {
    RowReader *rows = &chunker->rows;
    if ((!rows->path && !rows_open(rows, chunk->input->path, chunk->input->format, error)) ||
        !rows_read(rows, CHUNK, &chunk->text, &chunk->first_line, error))
        return false;
    chunk->ends_file = rows->has_ended;
    chunk->progress = chunker->finished_bytes + rows->position;
    return true;
}

// Reads the next chunk into `chunk`, reusing its buffer.
static bool chunker_next(Chunker *chunker, TextChunk *chunk, Error *error) {
    chunk->input = chunker->remaining.count ? chunker->remaining.items : NULL;
    if (!chunk->input)
        return true;
    if (!(chunk->input->kind == INPUT_TEXT ? read_text : read_rows)(chunker, chunk, error))
        return false;
    if (chunk->ends_file) {
        stream_close(chunker->stream);
        chunker->stream = NULL;
        rows_close(&chunker->rows);
        chunker->finished_bytes = chunk->progress;
        chunker->remaining = (Inputs){chunker->remaining.items + 1, chunker->remaining.count - 1};
    }
    return true;
}

// Each thread reads the next chunk and takes a sequence number for it (`ticket`). It encodes the
// chunk, waits until `turn` reaches that number, and then writes it. As a result, each thread holds
// only one chunk, and the output and any error come in the order of the input.
typedef struct {
    DataContext *context;
    const ChatFormat *chat;
    const InputFile *first_input;
    int64_t total_bytes;

    pthread_mutex_t reading;
    Chunker chunker;
    int64_t tickets;
    bool read_all;

    pthread_mutex_t writing;
    pthread_cond_t turn_passed;
    int64_t turn;
    Sidecar *sidecar;
    IndexedBuilder *builder;
    // The number of samples written, and how many of them are the second or a later sample of a
    // conversation that was split; see Conversation.
    int64_t samples, further_samples;
    bool failed;
    Error *error;
} TokenizerPool;

typedef struct {
    const TokenizerPool *pool;
    Encoder *encoder;
    TextChunk chunk;
    Conversation conversation;
    Tokens tokens;
    Bytes mask;
    Bytes ends; // size_t offsets in `tokens` at which documents end
    Error error;
} TokenizerWorker;

static void mark_end(TokenizerWorker *w) {
    bytes_append(&w->ends, &w->tokens.count, sizeof w->tokens.count);
}

static bool encode_conversation(TokenizerWorker *w, const json_t *object) {
    const Conversation *c = &w->conversation;
    if (!line_is_conversation(w->pool->context, object))
        return fail_input(&w->error, "expected a conversation, as on the first line: \"messages\", "
                                     "or \"prompt\" and \"completion\"");
    if (!chat_encode(w->pool->chat, w->encoder, object, false, &w->conversation, &w->error))
        return false;
    const size_t first = w->mask.size;
    bytes_append(&w->mask, c->loss_mask, c->tokens.count);
    for (size_t sample = 0, i = 0; sample < c->samples; sample++) {
        if (sample) {
            mark_end(w);
            w->mask.data[first + i] = MASK_CONTINUES;
        }
        for (; i < c->ends[sample]; i++)
            tokens_append(&w->tokens, c->tokens.ids[i]);
    }
    return true;
}

static bool encode_line(TokenizerWorker *w, StringView line) {
    json_t *object = line_parse(line, &w->error);
    const RowUse use = w->pool->chat ? ROW_CONVERSATION : ROW_DOCUMENT;
    StringView text;
    const bool ok = object && line_normalize(w->pool->context, object, use, &w->error) &&
                    (w->pool->chat ? encode_conversation(w, object)
                                   : line_text(w->pool->context, object, &text, &w->error) &&
                                         encoder_encode(w->encoder, text.bytes, text.size,
                                                        &w->tokens, &w->error));
    json_decref(object);
    mark_end(w);
    return ok;
}

static bool encode_lines(TokenizerWorker *w) {
    StringView rest = {w->chunk.text.data, w->chunk.text.size};
    for (int64_t number = w->chunk.first_line; rest.size; number++) {
        const StringView line = line_next(&rest);
        if (line.size && !encode_line(w, line))
            return fail_at_row(w->chunk.input->path, w->chunk.input->format, number, &w->error);
    }
    return true;
}

static bool report_invalid_line(TokenizerWorker *w) {
    StringView rest = {w->chunk.text.data, w->chunk.text.size};
    for (int64_t number = w->chunk.first_line; rest.size; number++) {
        const StringView line = line_next(&rest);
        json_t *string = json_stringn(line.bytes, line.size);
        if (!string)
            return fail_input(&w->error, "%s:%lld: this is not UTF-8 text; `iconv` converts it",
                              w->chunk.input->path, (long long)number);
        json_decref(string);
    }
    return fail_with_context(&w->error, "%s", w->chunk.input->path);
}

static bool encode_chunk(TokenizerWorker *w) {
    const Bytes *text = &w->chunk.text;
    w->tokens.count = w->mask.size = w->ends.size = 0;
    if (w->chunk.input->kind != INPUT_TEXT)
        return encode_lines(w);
    if (text->size && !encoder_encode(w->encoder, text->data, text->size, &w->tokens, &w->error))
        return report_invalid_line(w);
    if (w->chunk.ends_file)
        mark_end(w);
    return true;
}

static bool write_tokens(TokenizerPool *pool, const TokenizerWorker *w, size_t first, size_t end) {
    if (first == end)
        return true;
    const Tokens *prefix = tokenizer_prefix(pool->context->tokenizer);
    const bool needs_prefix = prefix->count && !pool->chat && !pool->builder->length;
    return (!needs_prefix ||
            builder_add(pool->builder, prefix->ids, NULL, (int64_t)prefix->count, pool->error)) &&
           builder_add(pool->builder, w->tokens.ids + first,
                       pool->chat ? w->mask.data + first : NULL, (int64_t)(end - first),
                       pool->error);
}

static bool end_document(TokenizerPool *pool, const InputFile *input, int32_t eod_token) {
    if (!pool->builder->length && !pool->chat) {
        pool->sidecar->empty_documents++;
        return true;
    }
    pool->sidecar->inputs[input - pool->first_input]++;
    return (eod_token == NO_TOKEN ||
            builder_add(pool->builder, &eod_token, NULL, 1, pool->error)) &&
           builder_end_document(pool->builder, pool->error);
}

static bool write_chunk(TokenizerPool *pool, const TokenizerWorker *w) {
    const InputFile *input = w->chunk.input;
    const int32_t eod_token =
        pool->chat ? NO_TOKEN : data_context_document_end(pool->context, input->kind != INPUT_TEXT);
    int32_t largest = eod_token;
    for (size_t i = 0; i < w->tokens.count; i++)
        largest = w->tokens.ids[i] > largest ? w->tokens.ids[i] : largest;
    if (!data_context_check_id(pool->context, input->path, largest, pool->error))
        return false;
    const size_t *ends = (const void *)w->ends.data;
    size_t first = 0;
    for (size_t i = 0; i < w->ends.size / sizeof *ends; first = ends[i++]) {
        pool->samples++;
        pool->further_samples +=
            pool->chat && first < ends[i] && w->mask.data[first] == MASK_CONTINUES;
        if (!write_tokens(pool, w, first, ends[i]) || !end_document(pool, input, eod_token))
            return false;
    }
    data_report_progress(pool->context, "tokenizing", input->path, w->chunk.progress,
                         pool->total_bytes);
    return write_tokens(pool, w, first, w->tokens.count);
}

// Reads, encodes and writes one chunk. Returns whether the thread should continue.
static bool work_once(TokenizerPool *pool, TokenizerWorker *w) {
    pthread_mutex_lock(&pool->reading);
    const int64_t ticket = pool->tickets++;
    w->chunk.input = NULL;
    bool ok = pool->read_all || chunker_next(&pool->chunker, &w->chunk, &w->error);
    pool->read_all = !ok || !w->chunk.input;
    pthread_mutex_unlock(&pool->reading);

    ok = ok && (!w->chunk.input || encode_chunk(w));

    pthread_mutex_lock(&pool->writing);
    while (pool->turn != ticket)
        pthread_cond_wait(&pool->turn_passed, &pool->writing);
    if (!pool->failed && !ok)
        *pool->error = w->error;
    pool->failed = pool->failed || !ok || (w->chunk.input && !write_chunk(pool, w));
    const bool goes_on = !pool->failed && w->chunk.input;
    pool->turn++;
    pthread_cond_broadcast(&pool->turn_passed);
    pthread_mutex_unlock(&pool->writing);
    return goes_on;
}

static void work(TokenizerPool *pool) {
    TokenizerWorker w = {pool, encoder_create(pool->context->tokenizer)};
    while (work_once(pool, &w))
        continue;
    encoder_free(w.encoder);
    bytes_free(&w.chunk.text);
    conversation_free(&w.conversation);
    tokens_free(&w.tokens);
    bytes_free(&w.mask);
    bytes_free(&w.ends);
}

bool tokenize_inputs(IndexedBuilder *builder, DataContext *context, Inputs inputs,
                     const ChatFormat *chat, Sidecar *sidecar, Error *error) {
    sidecar->inputs = allocate(inputs.count, sizeof *sidecar->inputs);
    sidecar->input_count = inputs.count;
    TokenizerPool pool = {context,
                          chat,
                          inputs.items,
                          .reading = PTHREAD_MUTEX_INITIALIZER,
                          .chunker = {inputs, encoder_create(context->tokenizer)},
                          .writing = PTHREAD_MUTEX_INITIALIZER,
                          .turn_passed = PTHREAD_COND_INITIALIZER,
                          .sidecar = sidecar,
                          .builder = builder,
                          .error = error};
    for (size_t i = 0; i < inputs.count; i++)
        pool.total_bytes += inputs.items[i].size;
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): the pragma reads it
    const int threads = (int)context->recipe->train.threads;
#pragma omp parallel num_threads(threads ? threads : host_cores())
    work(&pool);
    if (!pool.failed && pool.chunker.forced_cuts)
        note(context->notes,
             "the text has %lld runs of 16 MiB with no safe place to split; at the end of each, "
             "tokens "
             "may differ from those of the whole text",
             (long long)pool.chunker.forced_cuts);
    if (!pool.failed && pool.further_samples)
        note(context->notes,
             "%s conversations became %s samples, since a conversation is split wherever its "
             "earlier tokens are not a prefix of the next prompt, as when the chat template drops "
             "earlier reasoning",
             format_grouped(pool.samples - pool.further_samples).text,
             format_grouped(pool.samples).text);
    stream_close(pool.chunker.stream);
    rows_close(&pool.chunker.rows);
    bytes_free(&pool.chunker.unread);
    encoder_free(pool.chunker.encoder);
    return !pool.failed;
}
