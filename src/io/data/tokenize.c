#include "io/data/tokenize.h"

#include <pthread.h>

#include "base/host.h"
#include "io/data/chunks.h"
#include "io/data/json_lines.h"

// Each thread takes the next chunk, encodes it, and waits for its turn to write. So there is one
// chunk in memory for each thread, and both tokens and faults come in the order of the input.
typedef struct {
    DataContext *data_context;
    const ChatFormat *chat;
    const Input *first_input;
    int64_t total_bytes;

    pthread_mutex_t reading;
    Chunker chunker;
    int64_t tickets;
    bool read_all;

    pthread_mutex_t writing;
    pthread_cond_t turn_passed;
    int64_t turn;
    Sidecar *sidecar;
    TokenWriter *writer;
    bool failed;
    Error *error;
} Crew;

typedef struct {
    const Crew *crew;
    Encoder *encoder;
    Chunk chunk;
    Conversation conversation;
    Tokens tokens;
    Bytes mask;
    Bytes ends; // where each document ends among the tokens, as size_t
    Error error;
} Worker;

static void mark_end(Worker *w) {
    bytes_append(&w->ends, &w->tokens.count, sizeof w->tokens.count);
}

static bool encode_conversation(Worker *w, const json_t *object) {
    const Conversation *c = &w->conversation;
    if (!line_is_conversation(w->crew->data_context, object))
        return fail_input(&w->error, "expected a conversation, as on the first line: \"messages\", "
                                     "or \"prompt\" and \"completion\"");
    if (!chat_encode(w->crew->chat, w->encoder, object, false, &w->conversation, &w->error))
        return false;
    for (size_t i = 0; i < c->tokens.count; i++)
        tokens_append(&w->tokens, c->tokens.ids[i]);
    bytes_append(&w->mask, c->learned, c->tokens.count);
    return true;
}

static bool encode_line(Worker *w, Line line) {
    json_t *object = line_parse(line, &w->error);
    Line text;
    const bool ok = object && line_check_keys(w->crew->data_context, object, &w->error) &&
                    (w->crew->chat ? encode_conversation(w, object)
                                   : line_text(w->crew->data_context, object, &text, &w->error) &&
                                         encoder_encode(w->encoder, text.text, text.size,
                                                        &w->tokens, &w->error));
    json_decref(object);
    mark_end(w);
    return ok;
}

static bool encode_lines(Worker *w) {
    Line rest = {w->chunk.text.data, w->chunk.text.size};
    for (int64_t number = w->chunk.first_line; rest.size; number++) {
        const Line line = line_take(&rest);
        if (line.size && !encode_line(w, line))
            return fail_within(&w->error, "%s:%lld", w->chunk.input->path, (long long)number);
    }
    return true;
}

static bool blame_line(Worker *w) {
    Line rest = {w->chunk.text.data, w->chunk.text.size};
    for (int64_t number = w->chunk.first_line; rest.size; number++) {
        const Line line = line_take(&rest);
        json_t *string = json_stringn(line.text, line.size);
        if (!string)
            return fail_input(&w->error, "%s:%lld: this is not UTF-8 text; `iconv` converts it",
                              w->chunk.input->path, (long long)number);
        json_decref(string);
    }
    return fail_within(&w->error, "%s", w->chunk.input->path);
}

static bool encode_chunk(Worker *w) {
    const Bytes *text = &w->chunk.text;
    w->tokens.count = w->mask.size = w->ends.size = 0;
    if (w->chunk.input->kind != INPUT_TEXT)
        return encode_lines(w);
    if (text->size && !encoder_encode(w->encoder, text->data, text->size, &w->tokens, &w->error))
        return blame_line(w);
    if (w->chunk.ends_file)
        mark_end(w);
    return true;
}

static bool write_tokens(Crew *crew, const Worker *w, size_t first, size_t end) {
    return first == end ||
           writer_add(crew->writer, w->tokens.ids + first, crew->chat ? w->mask.data + first : NULL,
                      (int64_t)(end - first), crew->error);
}

static bool end_document(Crew *crew, const Input *input, int32_t last) {
    if (!crew->writer->length && !crew->chat) {
        crew->sidecar->empty_documents++;
        return true;
    }
    crew->sidecar->inputs[input - crew->first_input]++;
    return (last == NO_TOKEN || writer_add(crew->writer, &last, NULL, 1, crew->error)) &&
           writer_end_document(crew->writer, crew->error);
}

static bool write_chunk(Crew *crew, const Worker *w) {
    const Input *input = w->chunk.input;
    const int32_t last =
        crew->chat ? NO_TOKEN
                   : data_context_document_end(crew->data_context, input->kind != INPUT_TEXT);
    int32_t largest = last;
    for (size_t i = 0; i < w->tokens.count; i++)
        largest = w->tokens.ids[i] > largest ? w->tokens.ids[i] : largest;
    if (!data_context_check_id(crew->data_context, input->path, largest, crew->error))
        return false;
    const size_t *ends = (const void *)w->ends.data;
    size_t first = 0;
    for (size_t i = 0; i < w->ends.size / sizeof *ends; first = ends[i++]) {
        if (!write_tokens(crew, w, first, ends[i]) || !end_document(crew, input, last))
            return false;
    }
    data_report_progress(crew->data_context, "tokenizing", input->path, w->chunk.progress,
                         crew->total_bytes);
    return write_tokens(crew, w, first, w->tokens.count);
}

// Returns whether to go on.
static bool work_once(Crew *crew, Worker *w) {
    pthread_mutex_lock(&crew->reading);
    const int64_t ticket = crew->tickets++;
    w->chunk.input = NULL;
    bool ok = crew->read_all || chunker_next(&crew->chunker, &w->chunk, &w->error);
    crew->read_all = !ok || !w->chunk.input;
    pthread_mutex_unlock(&crew->reading);

    ok = ok && (!w->chunk.input || encode_chunk(w));

    pthread_mutex_lock(&crew->writing);
    while (crew->turn != ticket)
        pthread_cond_wait(&crew->turn_passed, &crew->writing);
    if (!crew->failed && !ok)
        *crew->error = w->error;
    crew->failed = crew->failed || !ok || (w->chunk.input && !write_chunk(crew, w));
    const bool goes_on = !crew->failed && w->chunk.input;
    crew->turn++;
    pthread_cond_broadcast(&crew->turn_passed);
    pthread_mutex_unlock(&crew->writing);
    return goes_on;
}

static void work(Crew *crew) {
    Worker w = {crew, encoder_create(crew->data_context->tokenizer)};
    while (work_once(crew, &w))
        continue;
    encoder_free(w.encoder);
    bytes_free(&w.chunk.text);
    conversation_free(&w.conversation);
    tokens_free(&w.tokens);
    bytes_free(&w.mask);
    bytes_free(&w.ends);
}

static int count_threads(const Recipe *recipe) {
    return recipe->train.threads ? (int)recipe->train.threads : host_cores();
}

bool tokenize_inputs(TokenWriter *writer, DataContext *data_context, Inputs inputs,
                     const ChatFormat *chat, Sidecar *sidecar, Error *error) {
    sidecar->inputs = allocate(inputs.count, sizeof *sidecar->inputs);
    sidecar->input_count = inputs.count;
    Crew crew = {data_context,
                 chat,
                 inputs.items,
                 .reading = PTHREAD_MUTEX_INITIALIZER,
                 .chunker = chunker_open(inputs, data_context->tokenizer),
                 .writing = PTHREAD_MUTEX_INITIALIZER,
                 .turn_passed = PTHREAD_COND_INITIALIZER,
                 .sidecar = sidecar,
                 .writer = writer,
                 .error = error};
    for (size_t i = 0; i < inputs.count; i++)
        crew.total_bytes += inputs.items[i].size;
#pragma omp parallel num_threads(count_threads(data_context->recipe))
    work(&crew);
    if (!crew.failed && crew.chunker.forced_cuts)
        note(data_context->notes,
             "the text has %lld stretches of 16 MiB with no word's end; at the end of each, tokens "
             "may differ from those of the whole text",
             (long long)crew.chunker.forced_cuts);
    chunker_close(&crew.chunker);
    return !crew.failed;
}
