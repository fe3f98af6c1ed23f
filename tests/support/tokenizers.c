#include "support/tokenizers.h"

#include "io/tokenizer/vocabulary.h"

static const char *spelled(const char *bytes, size_t size) {
    char *text = keep(allocate(2 * size + 1, 1));
    for (size_t i = 0; i < size; i++)
        encode_byte_level((uint8_t)bytes[i], text + strlen(text));
    return text;
}

static void add_to_vocab(json_t *vocab, const char *text) {
    if (!json_object_get(vocab, text))
        json_object_set_new(vocab, text, json_integer((json_int_t)json_object_size(vocab)));
}

json_t *tokenizer_json(const char *merges, const char *specials) {
    json_t *vocab = json_object(), *pairs = json_array(), *added = json_array();
    for (int byte = 0; byte < 256; byte++)
        add_to_vocab(vocab, spelled(&(char){(char)byte}, 1));
    const StringList entries = split_words(merges), names = split_words(specials);
    for (size_t i = 0; i < entries.count; i++) {
        const char *entry = entries.items[i], *plus = strchr(entry + 1, '+');
        const char *left = spelled(entry, (size_t)(plus - entry));
        const char *right = spelled(plus + 1, strlen(plus + 1));
        json_array_append_new(pairs, json_pack("[ss]", left, right));
        add_to_vocab(vocab, text_of("%s%s", left, right));
    }
    for (size_t i = 0; i < names.count; i++)
        json_array_append_new(
            added, json_pack("{si ss sb sb sb sb sb}", "id", (int)(json_object_size(vocab) + i),
                             "content", names.items[i], "single_word", false, "lstrip", false,
                             "rstrip", false, "normalized", false, "special", true));
    json_t *step = json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false,
                             "trim_offsets", false, "use_regex", true);
    return json_pack("{ss so so so s{ss so so}}", "version", "1.0", "added_tokens", added,
                     "decoder", json_deep_copy(step), "pre_tokenizer", step, "model", "type", "BPE",
                     "vocab", vocab, "merges", pairs);
}

void write_tokenizer(const char *folder, const char *specials) {
    static const char MERGES[] = "\t+t e+r h+e \tt+o \t+e e+n \tt+he t+he \t+r o+u \tr+ou t+er "
                                 "\trou+ter \t+s \ts+en d+s \tsen+ds a+c ac+h \te+ach k+en "
                                 "\tto+ken \te+x p+er";
    assert_ok(folder_create(folder, &error));
    json_t *tokenizer = tokenizer_json(MERGES, specials);
    json_t *config = json_pack("{ss ss?}", "tokenizer_class", "PreTrainedTokenizerFast",
                               "eos_token", split_words(specials).items[0]);
    assert_int_equal(
        json_object_size(json_object_get(json_object_get(tokenizer, "model"), "vocab")),
        FIRST_SPECIAL);
    write_json_file(text_of("%s/tokenizer.json", folder), tokenizer);
    write_json_file(text_of("%s/tokenizer_config.json", folder), config);
    json_decref(tokenizer);
    json_decref(config);
}

void write_json_file(const char *path, const json_t *json) {
    CHECK(json_dump_file(json, path, JSON_INDENT(1)) == 0, "cannot write %s", path);
}

const char *double_quoted(const char *text) {
    char *copy = keep(string_copy(text));
    for (char *quote = copy; (quote = strchr(quote, '\''));)
        *quote = '"';
    return copy;
}
