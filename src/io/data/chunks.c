#include "io/data/chunks.h"

#include <ctype.h>
#include <string.h>

#include "io/data/json_lines.h"

enum { CHUNK = 1 << 18, LONGEST_TEXT_CHUNK = 1 << 24, MARGIN = 512, MAX_TRIALS = 64 };

Chunker chunker_open(Inputs inputs, const Tokenizer *tokenizer) {
    return (Chunker){inputs, encoder_create(tokenizer)};
}

void chunker_close(Chunker *chunker) {
    stream_close(chunker->stream);
    bytes_free(&chunker->unread);
    encoder_free(chunker->encoder);
}

static size_t character_start(const char *text, size_t at) {
    for (int steps = 0; steps < 3 && (text[at] & 0xC0) == 0x80; steps++)
        at--;
    return at;
}

// Where the patterns of GPT-2, GLM, DeepSeek and Kimi all start a piece, whatever came long before:
// at the space after a word, at punctuation after a letter, or at the start of a line.
static bool may_start_piece(const char *at) {
    const unsigned char before = (unsigned char)at[-1], next = (unsigned char)*at;
    if (isspace(before))
        return before == '\n' && !isspace(next);
    return next == ' ' || (isalpha(before) && ispunct(next) && next != '\'') ||
           bytes_start_with(at, 3, "。") || bytes_start_with(at, 3, "，");
}

// The tokenizer has the last word, since it may have another pattern, or an added token here.
static bool cut_changes_nothing(Encoder *encoder, const char *text, size_t cut) {
    const size_t first = character_start(text, cut - MARGIN),
                 end = character_start(text, cut + MARGIN);
    Tokens whole = {0}, halves = {0};
    Error unused; // text that cannot be encoded is reported from its chunk, which may as well end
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

// These two return 0 if they need more text.
static size_t cut_text(Chunker *chunker) {
    const Bytes *text = &chunker->unread;
    if (tokenizer_is_bytes(encoder_tokenizer(chunker->encoder)))
        return text->size;
    const size_t last = text->size - MARGIN - 1;
    int trials = 0;
    for (size_t cut = last; cut > 2 * MARGIN && trials < MAX_TRIALS; cut--) {
        if (!may_start_piece(text->data + cut))
            continue;
        if (cut_changes_nothing(chunker->encoder, text->data, cut))
            return cut;
        trials++;
    }
    if (text->size < LONGEST_TEXT_CHUNK)
        return 0;
    chunker->forced_cuts++;
    return character_start(text->data, last);
}

static size_t cut_lines(const Bytes *text) {
    const char *newline = memrchr(text->data, '\n', text->size);
    return newline ? (size_t)(newline + 1 - text->data) : 0;
}

static bool find_cut(Chunker *chunker, const Input *input, size_t *cut, Error *error) {
    Bytes *unread = &chunker->unread;
    for (size_t size = CHUNK; size <= LONGEST_LINE; size *= 2) {
        if (!stream_fill(chunker->stream, unread, size, error))
            return false;
        *cut = stream_has_ended(chunker->stream) ? unread->size
               : input->kind == INPUT_TEXT       ? cut_text(chunker)
                                                 : cut_lines(unread);
        if (*cut || stream_has_ended(chunker->stream))
            return true;
    }
    return fail_input(error, "%s:%lld: the line is longer than 1 GiB", input->path,
                      (long long)chunker->line);
}

static int64_t count_newlines(const Bytes *text) {
    int64_t count = 0;
    for (size_t i = 0; i < text->size; i++)
        count += text->data[i] == '\n';
    return count;
}

bool chunker_next(Chunker *chunker, Chunk *chunk, Error *error) {
    const Input *input = chunk->input = chunker->left.count ? chunker->left.items : NULL;
    if (!input)
        return true;
    if (!chunker->stream) {
        const bool as_it_is = input->kind == INPUT_TEXT && !input->is_encoded &&
                              tokenizer_is_bytes(encoder_tokenizer(chunker->encoder));
        chunker->stream = stream_open(input->path, !as_it_is, error);
        chunker->line = 1;
    }
    size_t cut;
    if (!chunker->stream || !find_cut(chunker, input, &cut, error))
        return false;
    chunk->text.size = 0;
    bytes_append(&chunk->text, chunker->unread.data, cut);
    bytes_drop(&chunker->unread, cut);
    chunk->first_line = chunker->line;
    chunk->ends_file = stream_has_ended(chunker->stream);
    chunk->progress = chunker->finished_bytes + stream_position(chunker->stream);
    chunker->line += count_newlines(&chunk->text);
    if (chunk->ends_file) {
        stream_close(chunker->stream);
        chunker->stream = NULL;
        chunker->finished_bytes = chunk->progress;
        chunker->left = (Inputs){chunker->left.items + 1, chunker->left.count - 1};
    }
    return true;
}
