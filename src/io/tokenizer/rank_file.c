// Reads a tiktoken rank file, the format of the Kimi models' tiktoken.model. Each line has a token
// in Base64 and the token's rank. The rank is both its BPE merge priority and its id.
#include <nettle/base64.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/text.h"
#include "io/tokenizer/internal.h"

// The rank file holds neither the pre-tokenizer's regex nor the number of special tokens. The
// values below come from tokenization_kimi.py in Kimi's model repository.
#define CAPITAL "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define SMALL "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define WORD(letters) "[^\\r\\n\\p{L}\\p{N}]?" letters "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
static const char KIMI_PATTERN[] = "[\\p{Han}]+|" WORD(CAPITAL "*" SMALL "+")
    WORD(CAPITAL "+" SMALL
                 "*") "\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";
enum { SPECIAL_TOKENS = 256 };

// Decodes Base64 into `bytes`, and returns the end of the encoded text. Padding is optional.
static const char *read_base64(const char *text, char *bytes, size_t *size) {
    static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const size_t length = *size = strspn(text, DIGITS);
    struct base64_decode_ctx state;
    base64_decode_init(&state);
    REQUIRE(base64_decode_update(&state, size, (uint8_t *)bytes, length, text));
    return text + length + strspn(text + length, "=");
}

static bool read_line(Vocabulary *vocabulary, const char *line, char *scratch, Error *error) {
    size_t size;
    const char *gap = read_base64(line, scratch, &size), *rank = gap + strspn(gap, " \t");
    const char *end = rank + strspn(rank, "0123456789");
    end += strspn(end, " \t\r");
    if (rank == gap || *rank < '0' || *rank > '9' || (*end && *end != '\n'))
        return fail_input(error, "expected a " JSON_FILE ", or a tiktoken file with a token in "
                                 "Base64 and its rank on each line");
    if (size > MAX_TOKEN_BYTES) // derive_merges() takes quadratic time in a token's length
        return fail_input(error, "the token has over %d bytes", MAX_TOKEN_BYTES);
    return vocabulary_add(vocabulary, strtoll(rank, NULL, 10), scratch, size, error);
}

static bool read_lines(Vocabulary *vocabulary, const char *text, const char *path, Error *error) {
    size_t lines = 1, count = 0;
    for (const char *at = text; (at = strchr(at, '\n')); at++)
        lines++;
    vocabulary_create(vocabulary, lines);
    char *scratch = allocate(strlen(text), 1);
    bool ok = true;
    for (size_t number = 1; ok && number <= lines; number++) {
        text += strspn(text, " \t\r");
        if (*text && *text != '\n') {
            ok = read_line(vocabulary, text, scratch, error) ||
                 fail_with_context(error, "%s:%zu", path, number);
            count++;
        }
        text = strchrnul(text, '\n') + 1;
    }
    free(scratch);
    for (int byte = 0; ok && byte < 256; byte++) {
        if (vocabulary_find(vocabulary, &(char){(char)byte}, 1) == NO_TOKEN)
            return fail_input(error, "%s has no token for the byte %d", path, byte);
    }
    return ok && (count == vocabulary->size || fail_input(error, "%s skips some ranks", path));
}

// A rank file lists no merge rules. In tiktoken, any two tokens merge if their concatenation is a
// token, with that token's rank as the priority. So this adds a rule for every way of splitting a
// token into two tokens.
static void derive_merges(Merges *merges, const Vocabulary *vocabulary) {
    for (int32_t id = 0; (size_t)id < vocabulary->size; id++) {
        size_t size;
        const char *bytes = vocabulary_text(vocabulary, id, &size);
        for (size_t cut = 1; cut < size; cut++) {
            const int32_t left = vocabulary_find(vocabulary, bytes, cut);
            const int32_t right =
                left == NO_TOKEN ? NO_TOKEN : vocabulary_find(vocabulary, bytes + cut, size - cut);
            if (right != NO_TOKEN)
                merges_add(merges, (Merge){left, right, id, (uint32_t)id});
        }
    }
}

// Special tokens take the ids after the last rank. `names` is the added_tokens_decoder object of
// tokenizer_config.json, which is keyed by id. A special token that it does not list is named
// <|reserved_token_ID|>.
static bool add_special_tokens(Tokenizer *tokenizer, const json_t *names, Error *error) {
    const int64_t first = (int64_t)tokenizer->vocabulary.size;
    size_t named = 0;
    for (int64_t id = first;; id++) {
        char key[24], reserved[48];
        snprintf(key, sizeof key, "%lld", (long long)id);
        snprintf(reserved, sizeof reserved, "<|reserved_token_%s|>", key);
        const char *name = json_get_string(json_object_get(names, key), "content");
        if (!name && id >= first + SPECIAL_TOKENS)
            break;
        named += name != NULL;
        const char *text = name ? name : reserved;
        if (added_tokens_find(tokenizer->added, text) != NO_TOKEN)
            return fail_input(error, "it names %s twice", text);
        if (!vocabulary_add_unreachable(&tokenizer->vocabulary, id, text, strlen(text), error))
            return false;
        added_tokens_insert(&tokenizer->added[0], text, (int32_t)id);
    }
    return named == json_object_size(names) ||
           fail_input(error, "each entry needs a content, and one of the %d ids from %lld",
                      SPECIAL_TOKENS, (long long)first);
}

bool tokenizer_read_ranks(Tokenizer *tokenizer, const char *text, const char *path,
                          const json_t *config, const Notes *notes, Error *error) {
    if (!read_lines(&tokenizer->vocabulary, text, path, error))
        return false;
    const char *kind = json_get_string(config, "tokenizer_class");
    if (!kind && !ends_with(path, "/tiktoken.model") && !tokenizer->is_version_1)
        return fail_input(
            error,
            "%s has no pre-tokenizer pattern, and Moxie knows only Kimi's; if it is Kimi's "
            "tokenizer, name it tiktoken.model, and otherwise use the model's tokenizer.json",
            path);
    if (!kind)
        note(notes, "%s is assumed to be Kimi's: no " CONFIG_FILE " gives its class", path);
    else if (!strcasestr(kind, "TikToken"))
        return fail_input(error,
                          "%s is for a %s, whose pattern is unknown; the only rank files "
                          "supported are Kimi's",
                          path, kind);
    derive_merges(&tokenizer->merges, &tokenizer->vocabulary);
    tokenizer->ignores_merges = true;
    if (!add_special_tokens(tokenizer, json_object_get(config, "added_tokens_decoder"), error))
        return fail_with_context(error, "the " CONFIG_FILE " of %s: added_tokens_decoder", path);
    return pre_tokenizer_add(&tokenizer->pre, KIMI_PATTERN, error);
}
