// `moxie tokenize`: encodes standard input as token ids, or decodes ids back to text.
#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/command.h"
#include "io/tokenizer/tokenizer.h"

enum { TOKENIZER, DECODE };

static bool read_input(Bytes *input, Error *error) {
    enum { BLOCK_BYTES = 1 << 16 };
    while (!feof(stdin) && !ferror(stdin))
        input->size += fread(bytes_reserve(input, BLOCK_BYTES), 1, BLOCK_BYTES, stdin);
    return !ferror(stdin) || fail_input(error, "cannot read it: %s", strerror(errno));
}

// The digits are formatted by hand, because printf would take longer than the tokenizing.
static void print_ids(const Tokens *tokens) {
    char block[1 << 16], *end = stpcpy(block, "[");
    for (size_t i = 0; i < tokens->count; i++) {
        char digits[10];
        size_t count = 0;
        for (int32_t rest = tokens->ids[i]; rest || !count; rest /= 10)
            digits[count++] = (char)('0' + rest % 10);
        if (i)
            end = stpcpy(end, ", ");
        while (count)
            *end++ = digits[--count];
        if (end > block + sizeof block - 32) {
            fwrite(block, 1, (size_t)(end - block), stdout);
            end = block;
        }
    }
    fwrite(block, 1, (size_t)(stpcpy(end, "]\n") - block), stdout);
}

static bool encode(const Tokenizer *tokenizer, const char *text, size_t size, Error *error) {
    Encoder *encoder = encoder_create(tokenizer);
    Tokens tokens = {0};
    const bool ok = encoder_encode(encoder, text, size, &tokens, error);
    if (ok)
        print_ids(&tokens);
    tokens_free(&tokens);
    encoder_free(encoder);
    return ok;
}

// Returns the bytes of the token `id`, and sets `*size` to their count, or to 0 if the id is
// invalid.
static const char *text_of_id(const Tokenizer *tokenizer, const json_t *id, size_t *size) {
    const json_int_t value = json_is_integer(id) ? json_integer_value(id) : NO_TOKEN;
    return tokenizer_text(tokenizer, value >= 0 && value <= INT32_MAX ? (int32_t)value : NO_TOKEN,
                          size);
}

static bool decode(const Tokenizer *tokenizer, const char *text, size_t size, Error *error) {
    const size_t bom = size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_t *ids = json_loadb(text + bom, size - bom, 0, NULL);
    bool ok =
        json_is_array(ids) || fail_input(error, "expected a JSON array of ids, such as [1, 2]");
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        text_of_id(tokenizer, json_array_get(ids, i), &size);
        if (!size)
            ok = fail_input(error, "item %zu is not a token id; ids range from 0 to %lld", i + 1,
                            (long long)tokenizer_size(tokenizer) - 1);
    }
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        const char *bytes = text_of_id(tokenizer, json_array_get(ids, i), &size);
        fwrite(bytes, 1, size, stdout);
    }
    json_decref(ids);
    return ok;
}

static bool run_tokenize(Invocation *call, Error *error) {
    Tokenizer *tokenizer = tokenizer_open(call->options[TOKENIZER].value, call->notes, error);
    if (!tokenizer)
        return false;
    Bytes input = {0};
    const bool ok = read_input(&input, error) && (call->options[DECODE].value ? decode : encode)(
                                                     tokenizer, input.data, input.size, error);
    bytes_free(&input);
    tokenizer_close(tokenizer);
    return ok || fail_with_context(error, "standard input");
}

const Command TOKENIZE_COMMAND = {
    .name = "tokenize",
    .summary = "Print the token ids of standard input, as a JSON array",
    .details = "The text is encoded byte for byte as it is, and no BOS or EOS token is added.",
    .operand_hint = "tokenize reads standard input, and has no settings",
    .options = {[TOKENIZER] = {"--tokenizer", "FILE",
                               "a tokenizer.json, Kimi's tiktoken.model, a folder with either, a "
                               "run folder, a model on the Hugging Face Hub, or `bytes`",
                               .flags = OPTION_REQUIRED | OPTION_MAY_REPEAT},
                [DECODE] = {"--decode", NULL, "read a JSON array of ids, and print the text"}},
    .run = run_tokenize,
};
