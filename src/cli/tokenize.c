#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/outputs.h"
#include "io/tokenizer/tokenizer.h"

// The caller frees `*text` in any case.
static bool read_input(char **text, size_t *size, Error *error) {
    for (size_t room = 1 << 16;; room *= 2) {
        *text = reallocate(*text, room, 1);
        *size += fread(*text + *size, 1, room - *size, stdin);
        if (*size < room)
            break;
    }
    return !ferror(stdin) || fail_input(error, "cannot read it: %s", strerror(errno));
}

// With printf, this would take longer than the encoding.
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

// Of size 0 unless `id` is a token's.
static const char *text_of_id(const Tokenizer *tokenizer, const json_t *id, size_t *size) {
    const json_int_t value = json_is_integer(id) ? json_integer_value(id) : NO_TOKEN;
    return tokenizer_text(tokenizer, value >= 0 && value <= INT32_MAX ? (int32_t)value : NO_TOKEN,
                          size);
}

static bool decode(const Tokenizer *tokenizer, const char *text, size_t size, Error *error) {
    const size_t mark = size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_t *ids = json_loadb(text + mark, size - mark, 0, NULL);
    bool ok =
        json_is_array(ids) || fail_input(error, "expected a JSON array of ids, such as [1, 2]");
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        text_of_id(tokenizer, json_array_get(ids, i), &size);
        if (!size)
            ok = fail_input(error, "item %zu is not a token's id; those go from 0 to %lld", i + 1,
                            (long long)tokenizer_size(tokenizer) - 1);
    }
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        const char *bytes = text_of_id(tokenizer, json_array_get(ids, i), &size);
        fwrite(bytes, 1, size, stdout);
    }
    json_decref(ids);
    return ok;
}

static bool convert(const Tokenizer *tokenizer, bool decodes, Error *error) {
    char *text = NULL;
    size_t size = 0;
    const bool ok = read_input(&text, &size, error) &&
                    (decodes ? decode : encode)(tokenizer, text, size, error);
    free(text);
    return ok ? output_flush(error) : fail_within(error, "standard input");
}

static int run_tokenize(Console *console, int count, char **arguments) {
    Option options[] = {{.name = "--tokenizer"}, {.name = "--decode", .kind = OPTION_FLAG}};
    Draft draft;
    Error error;
    bool ok = arguments_parse(&draft, options, COUNT_OF(options), count, arguments, &error);
    if (ok && (draft.name || draft.overrides.count))
        ok = fail_input(&error,
                        "unexpected '%s': tokenize reads standard input, and has no settings",
                        draft.name ? draft.name : draft.overrides.items[0]);
    draft_free(&draft);
    Tokenizer *tokenizer = ok ? tokenizer_open(options[0].value, &console->notes, &error) : NULL;
    ok = tokenizer && convert(tokenizer, options[1].value, &error);
    tokenizer_close(tokenizer);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command TOKENIZE_COMMAND = {
    .name = "tokenize",
    .run = run_tokenize,
    .usage = "--tokenizer FILE [--decode]",
    .summary = "Print the token ids of standard input, as a JSON array",
    .details = "\nFILE is a tokenizer.json, Kimi's tiktoken.model, a folder that has one, a run's\n"
               "folder, a model on the hub, or `bytes`. The text is taken byte for byte, and gets\n"
               "no BOS or EOS. --decode reads such an array, and prints the text.\n",
};
