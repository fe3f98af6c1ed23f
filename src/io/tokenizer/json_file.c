// Reads the tokenizer.json format of Hugging Face's tokenizers library.
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "io/tokenizer/internal.h"
#include "io/tokenizer/nfc.h"
#include "io/tokenizer/tokenizer.h"

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) ||
           json_object_size(value) || json_array_size(value);
}

static bool check_model(const json_t *model, Error *error) {
    static const char *const REFUSED[] = {"byte_fallback", "dropout", "continuing_subword_prefix",
                                          "end_of_word_suffix"};
    const char *type = json_get_string(model, "type");
    if (!type && !json_object_get(model, "merges")) // older files leave the type out
        type = json_is_array(json_object_get(model, "vocab"))       ? "Unigram"
               : json_object_get(model, "max_input_chars_per_word") ? "WordPiece"
                                                                    : "WordLevel";
    if (type && strcmp(type, "BPE") != 0)
        return fail_input(error, "a %s model " ONLY_BPE, type);
    for (size_t i = 0; i < COUNT_OF(REFUSED); i++) {
        if (is_set(json_object_get(model, REFUSED[i])))
            return fail_input(error, "model.%s " ONLY_BPE, REFUSED[i]);
    }
    if (!json_is_object(json_object_get(model, "vocab")) ||
        !json_is_array(json_object_get(model, "merges")))
        return fail_input(error, "the model needs a vocab object and a list of merges");
    return true;
}

// Accepts NFC, alone or in a Sequence.
// NOLINTNEXTLINE(misc-no-recursion): the JSON parser limits the depth
static bool read_normalizer(Tokenizer *tokenizer, const json_t *normalizer, Error *error) {
    if (json_string_is(normalizer, "type", "Sequence")) {
        const json_t *steps = json_object_get(normalizer, "normalizers");
        for (size_t i = 0; i < json_array_size(steps); i++) {
            if (!read_normalizer(tokenizer, json_array_get(steps, i), error))
                return false;
        }
        return true;
    }
    const char *type = json_get_string(normalizer, "type");
    const bool is_nfc = json_string_is(normalizer, "type", "NFC");
    tokenizer->applies_nfc |= is_nfc;
    return is_nfc || !is_set(normalizer) ||
           fail_input(error, "the normalizer %s is not supported", type ? type : "without a type");
}

// `scratch` must be large enough for any token in the file.
static bool read_vocab(Vocabulary *vocabulary, json_t *vocab, char *scratch, Error *error) {
    vocabulary_create(vocabulary, json_object_size(vocab));
    const char *text;
    const json_t *value;
    json_object_foreach (vocab, text, value) {
        const int64_t id = json_is_integer(value) ? json_integer_value(value) : NO_TOKEN;
        size_t size;
        if (!(decode_byte_level(text, strlen(text), scratch, &size)
                  ? vocabulary_add(vocabulary, id, scratch, size, error)
                  : vocabulary_add_unreachable(vocabulary, id, text, strlen(text), error)))
            return fail_with_context(error, "model.vocab: '%s'", text);
    }
    return true;
}

// A merge is written as "LEFT RIGHT" or as ["LEFT", "RIGHT"].
static bool read_merge(Tokenizer *tokenizer, const json_t *entry, char *scratch, Error *error) {
    const char *left = json_string_value(json_array_get(entry, 0));
    const char *right = json_string_value(json_array_get(entry, 1));
    size_t left_length = json_string_length(json_array_get(entry, 0));
    if (json_is_string(entry)) {
        left = json_string_value(entry);
        if (strncmp(left, "#version", 8) == 0)
            return true;
        left_length = strcspn(left, " ");
        right = left[left_length] ? left + left_length + 1 : NULL;
    }
    if (!left || !right || json_array_size(entry) > 2)
        return fail_input(error, "expected two tokens");

    const Vocabulary *vocabulary = &tokenizer->vocabulary;
    size_t left_size, right_size;
    if (decode_byte_level(left, left_length, scratch, &left_size) &&
        decode_byte_level(right, strlen(right), scratch + left_size, &right_size)) {
        const Merge merge = {vocabulary_find(vocabulary, scratch, left_size),
                             vocabulary_find(vocabulary, scratch + left_size, right_size),
                             vocabulary_find(vocabulary, scratch, left_size + right_size),
                             (uint32_t)tokenizer->merges.count};
        if (merge.left != NO_TOKEN && merge.right != NO_TOKEN && merge.merged != NO_TOKEN) {
            merges_add(&tokenizer->merges, merge);
            return true;
        }
    }
    return fail_input(error, "'%.*s', '%s' and the two together must be byte-level tokens",
                      (int)left_length, left, right);
}

static bool read_model(Tokenizer *tokenizer, const json_t *model, size_t file_size, Error *error) {
    char *scratch = allocate(file_size, 1);
    bool ok = read_vocab(&tokenizer->vocabulary, json_object_get(model, "vocab"), scratch, error);
    const json_t *merges = json_object_get(model, "merges");
    for (size_t i = 0; ok && i < json_array_size(merges); i++) {
        ok = read_merge(tokenizer, json_array_get(merges, i), scratch, error) ||
             fail_with_context(error, "model.merges[%zu]", i);
    }
    free(scratch);
    tokenizer->ignores_merges = json_is_true(json_object_get(model, "ignore_merges"));
    for (int byte = 0; ok && is_set(json_object_get(model, "unk_token")) && byte < 256; byte++) {
        if (vocabulary_find(&tokenizer->vocabulary, &(char){(char)byte}, 1) == NO_TOKEN)
            return fail_input(error, "model.unk_token for bytes that have no token " ONLY_BPE);
    }
    return ok;
}

// As in the tokenizers library, an added token's stated id is ignored. It keeps the id that it has
// in the vocabulary, or else takes the next free id.
static bool read_added_token(Tokenizer *tokenizer, const json_t *token, const json_t *vocab,
                             bool *is_renumbered, Error *error) {
    static const char *const REFUSED[] = {"lstrip", "rstrip", "single_word"};
    const char *text = json_get_string(token, "content");
    if (!text || !*text)
        return fail_input(error, "it has no content");
    for (size_t i = 0; i < COUNT_OF(REFUSED); i++) {
        if (is_set(json_object_get(token, REFUSED[i])))
            return fail_input(error, "%s, which %s has, is not supported", REFUSED[i], text);
    }
    if (added_tokens_find(tokenizer->added, text) != NO_TOKEN)
        return true;
    if (tokenizer->added[0].count + tokenizer->added[1].count == MAX_ADDED_TOKENS)
        return fail_input(error, "there are over %d added tokens", MAX_ADDED_TOKENS);
    const json_t *known = json_object_get(vocab, text);
    int64_t id = json_integer_value(known);
    if (!known) {
        id = (int64_t)tokenizer->vocabulary.size;
        if (!vocabulary_add_unreachable(&tokenizer->vocabulary, id, text, strlen(text), error))
            return false;
    }
    const json_t *given = json_object_get(token, "id");
    *is_renumbered |= given && (double)id != json_number_value(given);
    added_tokens_insert(&tokenizer->added[json_is_true(json_object_get(token, "normalized"))], text,
                        (int32_t)id);
    return true;
}

// The config files may change the flags of tokenizer.json's added tokens, and append more.
static bool read_added_tokens(Tokenizer *tokenizer, json_t *own, const json_t *vocab,
                              bool *is_renumbered, Error *error) {
    json_t *configured = tokenizer->is_version_1 ? NULL : configured_tokens(&tokenizer->files, own);
    const json_t *token;
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(own); i++) {
        token = json_array_get(own, i);
        const json_t *changed = json_object_get(configured, json_get_string(token, "content"));
        ok = read_added_token(tokenizer, changed ? changed : token, vocab, is_renumbered, error) ||
             fail_with_context(error, "added_tokens[%zu]", i);
    }
    const char *text;
    json_object_foreach (configured, text, token)
        ok = ok && (read_added_token(tokenizer, token, vocab, is_renumbered, error) ||
                    fail_with_context(error, "a token that its config adds"));
    json_decref(configured);
    return ok;
}

// Reads the special tokens that a TemplateProcessing step puts before a single text.
// NOLINTNEXTLINE(misc-no-recursion): the JSON parser limits the depth
static bool read_prefix(Tokenizer *tokenizer, const json_t *processor, Error *error) {
    const json_t *steps = json_object_get(processor, "processors");
    for (size_t i = json_array_size(steps); i--;) { // a later step's tokens come first
        if (!read_prefix(tokenizer, json_array_get(steps, i), error))
            return false;
    }
    const json_t *pieces = json_object_get(processor, "single");
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const char *name =
            json_get_string(json_object_get(json_array_get(pieces, i), "SpecialToken"), "id");
        if (!name)
            break;
        const json_t *token = json_object_get(json_object_get(processor, "special_tokens"), name),
                     *ids = json_object_get(token, "ids");
        for (size_t j = 0; j < json_array_size(ids) || !ids; j++) {
            const json_t *value = json_array_get(ids, j);
            const int64_t id = json_is_integer(value) ? json_integer_value(value) : NO_TOKEN;
            if (id < 0 || id >= tokenizer_size(tokenizer))
                return fail_input(error, "post_processor: %s has no id in the vocabulary", name);
            tokens_append(&tokenizer->prefix, (int32_t)id);
        }
    }
    return true;
}

// A `normalized` token is matched in text that is already in NFC, so it must be in NFC too.
static bool check_normalized_tokens(const AddedTokens *added, Error *error) {
    Nfc *nfc = nfc_create();
    bool ok = true;
    for (size_t i = 0; ok && i < added->count; i++) {
        const char *text = added->tokens[i].text;
        size_t size = strlen(text);
        const char *normalized = nfc_normalize(nfc, text, &size);
        ok =
            (size == strlen(text) && memcmp(normalized, text, size) == 0) ||
            fail_input(error, "the added token %s is marked `normalized`, but is not in NFC", text);
    }
    nfc_free(nfc);
    return ok;
}

static bool read_root(Tokenizer *tokenizer, const json_t *root, size_t file_size,
                      bool *is_renumbered, Error *error) {
    const json_t *model = json_object_get(root, "model"), *vocab = json_object_get(model, "vocab");
    if (!json_is_object(model))
        return fail_input(error, "it has no `model`, so it is not a " JSON_FILE);
    if (!check_model(model, error) ||
        !read_normalizer(tokenizer, json_object_get(root, "normalizer"), error))
        return false;
    if (!pre_tokenizer_read_json(&tokenizer->pre, json_object_get(root, "pre_tokenizer"), error))
        return fail_with_context(error, "pre_tokenizer");
    if (!read_model(tokenizer, model, file_size, error))
        return false;
    const size_t vocab_size = tokenizer->vocabulary.size;
    if (!read_added_tokens(tokenizer, json_object_get(root, "added_tokens"), vocab, is_renumbered,
                           error))
        return false;
    // If the vocab skips ids, the tokenizers library may give an added token an id already in use.
    if (tokenizer->vocabulary.size > vocab_size && vocab_size != json_object_size(vocab))
        return fail_input(error, "added tokens after a vocab that skips ids are not supported");
    if (!tokenizer->is_version_1 &&
        !read_prefix(tokenizer, json_object_get(root, "post_processor"), error))
        return false;
    return !tokenizer->applies_nfc || check_normalized_tokens(&tokenizer->added[1], error);
}

bool tokenizer_read_json(Tokenizer *tokenizer, const char *text, const char *path,
                         const Notes *notes, Error *error) {
    json_t *root = json_object_parse(text, path, MAX_VOCABULARY_BYTES, error);
    bool is_renumbered = false;
    const bool ok = root && (read_root(tokenizer, root, strlen(text), &is_renumbered, error) ||
                             fail_with_context(error, "%s", path));
    if (ok && is_renumbered)
        note(notes,
             "%s: its added tokens' ids are out of order; like transformers, Moxie renumbers them",
             path);
    if (ok &&
        (is_set(json_object_get(root, "truncation")) || is_set(json_object_get(root, "padding"))))
        note(notes, "%s: its truncation and padding are not applied", path);
    json_decref(root);
    return ok;
}

char *bytes_as_json(void) {
    json_t *vocab = json_object();
    for (int byte = 0; byte < 256; byte++) {
        char text[3];
        encode_byte_level((uint8_t)byte, text);
        json_object_set_new(vocab, text, json_integer(byte));
    }
    json_t *step = json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false,
                             "trim_offsets", false, "use_regex", false);
    json_t *root =
        json_pack("{ss s[] sO so s{ss so s[]}}", "version", "1.0", "added_tokens", "pre_tokenizer",
                  step, "decoder", step, "model", "type", "BPE", "vocab", vocab, "merges");
    char *text = json_dumps(root, JSON_INDENT(2));
    json_decref(root);
    return text;
}
