// Tests tokenizers: their ids, what is refused, their files, and `moxie tokenize`.
#include <pthread.h>
#include <unistd.h>

#include "io/chat/chat.h"
#include "support/process.h"
#include "support/tokenizers.h"

#define SAMPLES FIXTURES "/tokenizers"

static char noted[4096];

static void add_note(void *context, const char *message) {
    strncat(noted, message, sizeof noted - strlen(noted) - 1);
}

static Tokenizer *open_named(const char *name) {
    static const Notes NOTES = {add_note};
    Tokenizer *tokenizer;
    noted[0] = '\0';
    assert_ok((tokenizer = tokenizer_open(name, &NOTES, &error)));
    return tokenizer;
}

// Writes `file` to tokenizer.json and releases it. `change` is JSON, with ` for each quotation
// mark, that is first merged into the file.
static const char *saved_with(json_t *file, const char *change) {
    char *text = keep(string_copy(change));
    for (char *mark; (mark = strchr(text, '`'));)
        *mark = '"';
    json_t *changes = json_loads(text, 0, NULL);
    CHECK(json_object_update_recursive(file, changes) == 0, "not a JSON object: %s", text);
    write_json_file("tokenizer.json", file);
    json_decref(changes);
    json_decref(file);
    return "tokenizer.json";
}

static const char *saved_with_pattern(const char *pattern) {
    json_t *file = tokenizer_json("a+b", "");
    json_object_set_new(file, "pre_tokenizer",
                        json_pack("{ss s[{ss s{ss} ss} {ss sb}]}", "type", "Sequence",
                                  "pretokenizers", "type", "Split", "pattern", "Regex", pattern,
                                  "behavior", "Isolated", "type", "ByteLevel", "use_regex", false));
    return saved_with(file, "{}");
}

static Tokens encoded(const Tokenizer *tokenizer, const char *text, size_t size) {
    Encoder *encoder = encoder_create(tokenizer);
    Tokens tokens = {0};
    assert_ok(encoder_encode(encoder, text, size, &tokens, &error));
    encoder_free(encoder);
    keep(tokens.ids);
    return tokens;
}

// The tokens' texts, with a / between them.
static const char *cut_by(const char *name, const char *text) {
    Tokenizer *tokenizer = open_named(name);
    const Tokens tokens = encoded(tokenizer, text, strlen(text));
    const char *cut = "";
    for (size_t i = 0, size; i < tokens.count; i++) {
        const char *bytes = tokenizer_text(tokenizer, tokens.ids[i], &size);
        cut = text_of("%s%s%.*s", cut, i ? "/" : "", (int)size, bytes);
    }
    tokenizer_close(tokenizer);
    return cut;
}

static uint64_t fingerprint_of(const char *name) {
    Tokenizer *tokenizer = open_named(name);
    const uint64_t fingerprint = tokenizer_fingerprint(tokenizer);
    tokenizer_close(tokenizer);
    return fingerprint;
}

static void resave(const char *name, const char *folder) {
    Tokenizer *tokenizer = open_named(name);
    assert_ok(tokenizer_save(tokenizer, NULL, folder, &error));
    tokenizer_close(tokenizer);
}

static json_t *read_sample(const char *name) {
    json_t *json = json_load_file(text_of(SAMPLES "/%s", name), JSON_ALLOW_NUL, NULL);
    assert_non_null(json);
    return json;
}

static void ids_are_those_of_the_libraries(void **state) {
    json_t *expected = read_sample("expected.json"), *sample;
    json_t *text = json_object_get(expected, "text"), *cases = json_object_get(expected, "cases");
    assert_int_equal(json_object_size(cases), 7);
    const char *name;
    json_object_foreach (cases, name, sample) {
        json_t *file = read_sample("tokenizer.json"), *ids = json_object_get(sample, "ids");
        const bool is_json =
            json_object_set(file, "pre_tokenizer", json_object_get(sample, "pre_tokenizer")) == 0;
        const char *path = saved_with(file, "{}");
        Tokenizer *tokenizer = open_named(is_json ? path : SAMPLES "/kimi");
        const Tokens tokens = encoded(tokenizer, json_string_value(text), json_string_length(text));
        for (size_t i = 0; i < tokens.count; i++)
            CHECK(tokens.ids[i] == json_integer_value(json_array_get(ids, i)), "%s: id %zu", name,
                  i);
        assert_int_equal(tokens.count, json_array_size(ids));
        tokenizer_close(tokenizer);
    }
    json_decref(expected);
}

static void the_earliest_merge_goes_first_and_then_the_leftmost(void **state) {
    const char *path = saved_with(tokenizer_json("b+c a+b a+a ab+c", ""), "{}");
    assert_string_equal(cut_by(path, "abc"), "a/bc");
    assert_string_equal(cut_by(path, "aaaaab"), "aa/aa/ab");
    assert_string_equal(cut_by(path, "aaa"), "aa/a");
    assert_string_equal(cut_by(path, ""), "");

    saved_with(tokenizer_json("b+c a+b a+a ab+c", ""), "{`model`: {`ignore_merges`: true}}");
    assert_string_equal(cut_by(path, "abc.abcd"), "abc/./a/bc/d");
}

static void added_tokens_are_cut_out_leftmost_and_longest(void **state) {
    const char *path = saved_with(tokenizer_json("<+a x+y", "<a> <a><b> >x y"), "{}");
    assert_string_equal(cut_by(path, "<a><b><a><b<a>x>xy"), "<a><b>/<a>/</b/<a>/x/>x/y");
    Tokenizer *tokenizer = open_named(path);
    assert_int_equal(tokenizer_added_token(tokenizer, "<a><b>"), 259);
    assert_int_equal(tokenizer_added_token(tokenizer, "y"), 'y'); // it keeps its vocabulary id
    assert_contains(noted, "renumbers");
    assert_int_equal(tokenizer_size(tokenizer), 261);
    assert_int_equal(tokenizer_added_token(tokenizer, "<a><"), NO_TOKEN);
    assert_int_equal(tokenizer_added_token(tokenizer, "xy"), NO_TOKEN);
    assert_int_equal(tokenizer_added_token(tokenizer, ""), NO_TOKEN);
    tokenizer_close(tokenizer);
}

// In quadratic time this would outlast the test's limit.
static void a_megabyte_can_be_one_word(void **state) {
    enum { SIZE = (1 << 20) + 3 };
    Tokenizer *tokenizer = open_named(saved_with(tokenizer_json("a+a aa+aa", ""), "{}"));
    const Tokens tokens = encoded(tokenizer, memset(keep(allocate(SIZE, 1)), 'a', SIZE), SIZE);
    assert_int_equal(tokens.count, SIZE / 4 + 2);
    for (size_t i = 0; i < SIZE / 4; i++)
        assert_int_equal(tokens.ids[i], 257);
    assert_memory_equal(tokens.ids + SIZE / 4, ((int32_t[]){256, 'a'}), 2 * sizeof(int32_t));
    tokenizer_close(tokenizer);
}

// Each pair of letters occurs once and the last merges first, so the end decides the first token.
static void a_long_words_end_can_change_its_start(void **state) {
    static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXY";
    enum { SIZE = 51 * 51 };
    char word[SIZE], *end = word, merges[4 * SIZE];
    for (const char *first = LETTERS; *first; first++) {
        *end++ = *first;
        for (const char *second = first + 1; *second; second++)
            end = mempcpy(end, (char[]){*first, *second}, 2);
    }
    for (size_t i = 0; i + 1 < SIZE; i++)
        sprintf(merges + 4 * i, "%c+%c ", word[SIZE - 2 - i], word[SIZE - 1 - i]);
    Tokenizer *tokenizer = open_named(saved_with(tokenizer_json(merges, ""), "{}"));
    const Tokens tokens = encoded(tokenizer, word, SIZE);
    assert_int_equal(tokens.count, SIZE / 2 + 1);
    assert_int_equal(tokens.ids[0], 'a');
    for (size_t i = 1; i < tokens.count; i++)
        assert_int_equal(tokens.ids[i], 256 + SIZE - 1 - 2 * i);
    tokenizer_close(tokenizer);
}

enum { WORDS = 100000, WORD_SIZE = 7 };

typedef struct {
    const Tokenizer *tokenizer;
    const char *text;
    Tokens tokens;
} Share;

static void *encode_share(void *argument) {
    Share *share = argument;
    share->tokens = encoded(share->tokenizer, share->text, (size_t)WORDS * WORD_SIZE);
    return NULL;
}

// The text has more distinct words than the encoder's cache holds.
static void threads_share_a_tokenizer_and_cache_words_correctly(void **state) {
    char *text = keep(allocate(WORDS, WORD_SIZE));
    uint64_t counter = 0;
    for (int i = 0; i < WORDS * WORD_SIZE; i++)
        text[i] = (char)(i % WORD_SIZE ? draw(&counter, 'a', 'g') : ' ');
    Tokenizer *tokenizer = open_named(saved_with(tokenizer_json("a+b", ""), "{}"));
    Share shares[] = {{tokenizer, text}, {tokenizer, text}};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, encode_share, &shares[0]), 0);
    encode_share(&shares[1]);
    pthread_join(thread, NULL);
    for (const Share *share = shares; share < shares + 2; share++) {
        size_t count = 0;
        for (int i = 0; i < WORDS * WORD_SIZE; i++) {
            const bool merges = i + 1 < WORDS * WORD_SIZE && text[i] == 'a' && text[i + 1] == 'b';
            assert_int_equal(share->tokens.ids[count++], merges ? 256 : text[i]);
            i += merges;
        }
        assert_int_equal(share->tokens.count, count);
    }
    tokenizer_close(tokenizer);
}

static void text_must_be_utf8_unless_the_tokens_are_bytes(void **state) {
    static const char *const BROKEN[] = {"\x80",
                                         "\xC3",
                                         "\xC3(",
                                         "\xC0\xAF",
                                         "\xE0\x9F\xBF",
                                         "\xED\xA0\x80",
                                         "\xF4\x90\x80\x80",
                                         "\xF8\x90\x80\x80",
                                         "\xE4\xB8<s>"};
    Tokenizer *tokenizer = open_named(saved_with(tokenizer_json("a+b", "<s>"), "{}"));
    Encoder *encoder = encoder_create(tokenizer);
    Tokens tokens = {0};
    assert_ok(encoder_encode(encoder, "ab", 2, &tokens, &error));
    for (size_t i = 0; i < COUNT_OF(BROKEN); i++) {
        const char *text = text_of("ab<s>é%s", BROKEN[i]);
        assert_refused(encoder_encode(encoder, text, strlen(text), &tokens, &error),
                       "not UTF-8 at byte 8");
        assert_int_equal(tokens.count, 1);
    }
    tokens_free(&tokens);
    encoder_free(encoder);
    tokenizer_close(tokenizer);
    assert_string_equal(cut_by("Bytes", "a\xFF\x80"), "a/\xFF/\x80");
}

static const char *normalized_by(const Tokenizer *tokenizer, const char *text) {
    const Tokens tokens = encoded(tokenizer, text, strlen(text));
    Bytes decoded = {0};
    for (size_t i = 0, size; i < tokens.count; i++) {
        const char *bytes = tokenizer_text(tokenizer, tokens.ids[i], &size);
        bytes_append(&decoded, bytes, size);
    }
    bytes_append(&decoded, "", 1);
    return keep(decoded.data);
}

static void nfc_is_applied_between_special_tokens(void **state) {
    static const char *const CASES[][2] = {
        {"a long stretch of ASCII, cafe\u0301 au lait",
         "a long stretch of ASCII, caf\u00e9 au lait"},
        {"12345678e\u0301", "12345678\u00e9"},
        {"\u0301\u212b", "\u0301\u00c5"},
        {"\u1e0b\u0323q\u0307\u0323", "\u1e0d\u0307q\u0323\u0307"}, // marks are reordered
        {"\u1112\u1161\u11ab\uac00\u11a7", "\ud55c\uac00\u11a7"},   // Hangul
        {"\u0958", "\u0915\u093c"},                                 // excluded from composition
        {"<s>\u0338>\u0338", "<s>\u0338\u226f"},
        // The tokenizers library predates these characters, so it leaves them unchanged.
        {"\U00011935\U00011930a\u1df6\u0323", "\U00011935\U00011930a\u1df6\u0323"},
    };
    const uint64_t without_nfc = fingerprint_of(saved_with(tokenizer_json("a+b", "<s>"), "{}"));
    Tokenizer *tokenizer = open_named(
        saved_with(tokenizer_json("a+b", "<s>"),
                   "{`normalizer`: {`type`: `Sequence`, `normalizers`: [{`type`: `NFC`}]}}"));
    assert_true(tokenizer_fingerprint(tokenizer) != without_nfc);
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_string_equal(normalized_by(tokenizer, CASES[i][0]), CASES[i][1]);
    Encoder *encoder = encoder_create(tokenizer);
    Tokens tokens = {0};
    assert_refused(encoder_encode(encoder, "e\u0301\xFF", 4, &tokens, &error), "UTF-8 at byte 4");
    tokens_free(&tokens);
    encoder_free(encoder);
    tokenizer_close(tokenizer);
}

static void other_kinds_are_refused_by_name(void **state) {
    static const char *const CASES[][2] = {
        {"{`model`: {`type`: `Unigram`}}", "Unigram"},
        {"{`model`: {`type`: `WordPiece`}}", "WordPiece"},
        {"{`model`: {`byte_fallback`: true}}", "byte_fallback"},
        {"{`model`: {`dropout`: 0.1}}", "dropout"},
        {"{`model`: {`end_of_word_suffix`: `</w>`}}", "end_of_word_suffix"},
        {"{`model`: 3}", "no `model`"},
        {"{`normalizer`: {`type`: `NFKC`}}", "normalizer NFKC"},
        {"{`normalizer`: {`type`: `NFC`}, `added_tokens`: [{`content`: `e\\u0301`, "
         "`normalized`: true}]}",
         "is not in NFC"},
        {"{`normalizer`: {`type`: `Sequence`, `normalizers`: [{`type`: `Strip`}]}}", "Strip"},
        {"{`pre_tokenizer`: {`type`: `Metaspace`}}", "Metaspace"},
        {"{`pre_tokenizer`: null}", "no ByteLevel"},
        {"{`pre_tokenizer`: {`type`: `Split`, `behavior`: `Removed`}}", "Removed"},
        {"{`pre_tokenizer`: {`type`: `Split`, `behavior`: `Isolated`}}", "String"},
        {"{`pre_tokenizer`: {`type`: `Sequence`, `pretokenizers`: [{`type`: `ByteLevel`}, "
         "{`type`: `Digits`}]}}",
         "Digits after ByteLevel"},
        {"{`added_tokens`: [{`content`: `<mask>`, `lstrip`: true}]}", "lstrip, which <mask>"},
        {"{`added_tokens`: [{}]}", "added_tokens[0]"},
        {"{`model`: {`merges`: [`a b`, `a c`]}}", "merges[1]: 'a', 'c'"},
        {"{`model`: {`merges`: [`ab`]}}", "merges[0]: expected two"},
        {"{`model`: {`vocab`: {`ab`: 5}}}", "also has the id 5"},
        {"{`model`: {`vocab`: {`ab`: -1}}}", "'ab': its id"},
        {"{`model`: {`vocab`: {`ab`: 300}}}", "skips ids"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *path = saved_with(tokenizer_json("a+b", "<s>"), CASES[i][0]);
        assert_refused(tokenizer_open(path, NULL, &error), CASES[i][1]);
    }
}

static void patterns_that_could_be_misread_are_refused(void **state) {
    static const char *const CASES[][2] = {
        {"a|\\w+", "on: \\w+"},
        {"a|^b", "on: ^b"},
        {"(?<=a)b", "on: (?<="},
        {"a{1,3}+", "on: {1,3}+"},
        {"a{,3}", "on: {,3}"},
        {"[[:alpha:]]", "on: [:alpha"},
        {"\\p{Greek}", "on: \\p{Gr"},
        {"(?i:é)", "on: é"},
        {"(?i:ss)", "on: ss"},
        {"(a)\\1", "on: \\1"},
        {"[a", "on: [a"},
        {"[z-a]", "on: z-a"},
        {"a\\", "on: \\"},
        {"(a", "closing parenthe"},
        {"a*", "an empty text"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_refused(tokenizer_open(saved_with_pattern(CASES[i][0]), NULL, &error), CASES[i][1]);
    assert_string_equal(cut_by(saved_with_pattern("b$"), "abab\nab"), "ab/a/b/\n/a/b");
}

static void other_files_are_refused(void **state) {
    static const char *const CASES[][2] = {
        {"\n\x0E\n\x05<unk>\x15", "SentencePiece"},
        {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
        {"{\"model\": {", "invalid JSON"},
        {"", "empty"},
        {"YQ== 0\nnot a rank\n", "file:2: expected"},
        {"YQ== 0\nYQ== 1\n", "file:2: the same token"},
        {"YQ== 0\n", "no token for the byte 0"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        write_text("file", CASES[i][0]);
        assert_refused(tokenizer_open("file", NULL, &error), CASES[i][1]);
    }
    assert_refused(tokenizer_open("missing.json", NULL, &error), "missing.json is not a file");
    assert_refused(tokenizer_open(".", NULL, &error), "has no tokenizer.json or tiktoken.model");
    write_text("tokenizer.model", "\n");
    assert_refused(tokenizer_open(".", NULL, &error), "SentencePiece");
}

static void what_is_not_applied_is_noted(void **state) {
    json_t *file = tokenizer_json("", "");
    json_object_del(json_object_get(json_object_get(file, "model"), "vocab"), "q");
    const char *path = saved_with(file, "{`truncation`: {`max_length`: 1}}");
    assert_string_equal(cut_by(path, "aqb"), "a/b");
    assert_contains(noted, "truncation");
    assert_contains(noted, "no token for 1 of the bytes");
}

static void assert_ends(const char *name, int32_t bos, int32_t eos) {
    Tokenizer *tokenizer = open_named(name);
    assert_int_equal(tokenizer_bos(tokenizer), bos);
    assert_int_equal(tokenizer_eos(tokenizer), eos);
    tokenizer_close(tokenizer);
}

static void bos_and_eos_come_from_the_config(void **state) {
    const char *path = saved_with(tokenizer_json("", "<a> <b> <|endoftext|>"), "{}");
    assert_ends(path, NO_TOKEN, 258);
    write_text("special_tokens_map.json", "{\"bos_token\": \"<b>\", \"eos_token\": \"<a>\"}");
    assert_ends(path, 257, 256);
    write_text("tokenizer_config.json",
               "{\"bos_token\": {\"content\": \"<a>\"}, \"eos_token\": \"<b>\"}");
    assert_ends(path, 257, 256);
    write_text("tokenizer_config.json", // as transformers saves it; it overrides the map
               "{\"model_max_length\": 1000000000000000019884624838656, \"eos_token\": \"<b>\", "
               "\"added_tokens_decoder\": {}}");
    assert_ends(path, NO_TOKEN, 257);
    write_text("tokenizer_config.json", "{\n\"eos_token\": }");
    assert_refused(tokenizer_open(path, NULL, &error), "tokenizer_config.json:2: invalid JSON");
    assert_ends("bytes", NO_TOKEN, NO_TOKEN);
}

static void a_rank_file_has_256_special_tokens(void **state) {
    Tokenizer *tokenizer = open_named(SAMPLES "/kimi/tiktoken.model");
    const int32_t first = (int32_t)tokenizer_size(tokenizer) - 256;
    assert_int_equal(tokenizer_bos(tokenizer), first);
    assert_int_equal(tokenizer_eos(tokenizer), first + 1);
    assert_int_equal(tokenizer_added_token(tokenizer, text_of("<|reserved_token_%d|>", first + 2)),
                     first + 2);
    write_tokenizer("other", "<s>");
    assert_refused(tokenizer_save(tokenizer, NULL, "other", &error), "would override");
    tokenizer_close(tokenizer);

    resave(SAMPLES "/kimi", "kimi");
    write_text("kimi/tokenizer_config.json", "{\"tokenizer_class\": \"QWenTokenizer\"}");
    assert_refused(tokenizer_open("kimi", NULL, &error), "QWenTokenizer");
    write_text("kimi/tokenizer_config.json",
               "{\"added_tokens_decoder\": {\"5\": {\"content\": \"x\"}}}");
    assert_refused(tokenizer_open("kimi", NULL, &error), "one of the 256 ids");
    unlink("kimi/tokenizer_config.json");
    tokenizer_close(open_named("kimi"));
    assert_contains(noted, "assumed to be Kimi's");
    write_text("cl100k_base.tiktoken", read_file(SAMPLES "/kimi/tiktoken.model", NULL));
    assert_refused(tokenizer_open("cl100k_base.tiktoken", NULL, &error), "knows only Kimi's");
}

static void write_as_on_windows(const char *path, const char *source) {
    FILE *file = fopen(path, "w");
    fputs("\xEF\xBB\xBF\r\n", file);
    for (const char *at = read_file(source, NULL); *at; at++)
        fputs(*at == '\n' ? " \r\n\r\n" : (char[]){*at, 0}, file);
    fclose(file);
}

static void the_fingerprint_follows_the_ids_and_not_the_layout(void **state) {
    const uint64_t plain = fingerprint_of(saved_with(tokenizer_json("a+b b+c", "<s>"), "{}"));
    assert_int_equal(plain, 0x6b9a9b9cc01b3ca4); // datasets store these
    assert_int_equal(fingerprint_of("bytes"), 0xd30345fef8ac3570);

    write_as_on_windows("my tokenizer.json", "tokenizer.json");
    assert_int_equal(fingerprint_of("my tokenizer.json"), plain);
    resave(SAMPLES "/kimi", "kimi");
    write_as_on_windows("kimi/tiktoken.model", SAMPLES "/kimi/tiktoken.model");
    assert_int_equal(fingerprint_of("kimi"), fingerprint_of(SAMPLES "/kimi"));

    static const char *const CHANGES[] = {
        "{`model`: {`merges`: [`#version: 0.2`, `a b`, `b c`]}, `decoder`: null}",
        "{`model`: {`merges`: [`b c`, `a b`]}}",
        "{`model`: {`vocab`: {`a`: 98, `b`: 97}}}",
        "{`model`: {`ignore_merges`: true}}",
        "{`pre_tokenizer`: {`use_regex`: false}}",
        "{`pre_tokenizer`: {`add_prefix_space`: true}}",
        "{`added_tokens`: [{`content`: `<t>`}]}",
    };
    for (size_t i = 0; i < COUNT_OF(CHANGES); i++) {
        const char *path = saved_with(tokenizer_json("a+b b+c", "<s>"), CHANGES[i]);
        CHECK((fingerprint_of(path) == plain) == (i == 0), "%s", CHANGES[i]);
    }
}

static void a_saved_tokenizer_opens_the_same(void **state) {
    write_tokenizer("model", GLM_SPECIALS);
    write_text("model/chat_template.jinja", "{{ messages }}");
    write_text("model/tokenizer_config.json",
               "{\"tokenizer_class\": \"LlamaTokenizerFast\", "
               "\"eos_token\": \"<sop>\", \"model_max_length\": 77}");
    resave("model/tokenizer.json", "a/copy");
    assert_string_equal(read_file("a/copy/tokenizer.json", NULL),
                        read_file("model/tokenizer.json", NULL));
    assert_string_equal(read_file("a/copy/chat_template.jinja", NULL), "{{ messages }}");
    assert_contains(read_file("a/copy/tokenizer_config.json", NULL), "PreTrainedTokenizerFast");
    assert_contains(read_file("a/copy/tokenizer_config.json", NULL), "\"model_max_length\": 77");
    assert_ends("a/copy", NO_TOKEN, FIRST_SPECIAL + 2);

    resave("bytes", "plain");
    Tokenizer *bytes = open_named("plain"), *other = open_named("model");
    assert_true(tokenizer_is_bytes(bytes) && !tokenizer_is_bytes(other));
    assert_int_equal(tokenizer_fingerprint(bytes), fingerprint_of("bytes"));
    tokenizer_close(bytes);
    tokenizer_close(other);
}

static void a_run_or_a_cached_model_names_a_tokenizer(void **state) {
    write_tokenizer("run/base", "<s>");
    write_text("run/recipe.yaml", "\n");
    assert_string_equal(cut_by("run", "the router<s>"), "the/ router/<s>");
    assert_int_equal(unlink("run/base/tokenizer.json"), 0);
    assert_refused(tokenizer_open("run", NULL, &error), "base has no tokenizer.json");
    run_moxie(0, "train " SMALL_MODEL "data.mock=true model.vocab_size=300 train.steps=1 out=mock");
    assert_int_equal(fingerprint_of("mock"), fingerprint_of("bytes"));
    assert_int_equal(fingerprint_of(FIXTURES "/run_v2"), fingerprint_of("bytes"));

    // The files in the hub's cache are links to blobs.
    const char *commit = "0123456789abcdef0123456789abcdef01234567";
    const char *snapshot = text_of("hub/models--lab--model/snapshots/%s", commit);
    write_tokenizer(snapshot, "<s>");
    const char *link = text_of("%s/tokenizer.json", snapshot);
    assert_int_equal(rename(link, "hub/blob") || symlink("../../../blob", link), 0);
    assert_ends(link, NO_TOKEN, FIRST_SPECIAL);
    setenv("HF_HUB_CACHE", keep(path_absolute("hub")), true);
    assert_ends(text_of("lab/model@%s", commit), NO_TOKEN, FIRST_SPECIAL);
}

static const char *tokenize(int status, const char *input, const char *options) {
    write_text("input", input);
    write_text("script", text_of("exec '%s' tokenize %s <input", MOXIE, options));
    const Outcome outcome = finish(start_command("sh script"));
    CHECK(outcome.status == status, "tokenize %s: %d: %s", options, outcome.status, outcome.output);
    return outcome.output;
}

static void the_command_prints_ids_and_decodes_them(void **state) {
    write_tokenizer("t", "<s>");
    assert_string_equal(tokenize(0, "the router\r\n<s>", "--tokenizer t/tokenizer.json"),
                        "[263, 268, 13, 10, 280]\n");
    assert_string_equal(tokenize(0, "", "--tokenizer t"), "[]\n");
    assert_string_equal(tokenize(0, "\xEF\xBB\xBF[263,\r\n280]", "--decode --tokenizer=t"),
                        "the<s>");

    char *text = keep(allocate(100001, 1)); // longer than the command's buffers
    for (int i = 0; i < 100000; i += 10)
        stpcpy(text + i, " the 世\t7");
    assert_string_equal(tokenize(0, tokenize(0, text, "--tokenizer t"), "--tokenizer t --decode"),
                        text);

    assert_contains(tokenize(2, "a\xFF", "--tokenizer t"), "not UTF-8 at byte 2");
    assert_contains(tokenize(2, "[1, 281]", "--tokenizer t --decode"), "item 2");
    assert_contains(tokenize(2, "[4294967297]", "--tokenizer t --decode"), "item 1");
    assert_contains(tokenize(2, "the", "--tokenizer t --decode"), "JSON array");
    assert_contains(tokenize(2, "", "--tokenizer t notes.txt"), "reads standard input");
    assert_contains(tokenize(2, "", ""), "--tokenizer");
    assert_contains(tokenize(1, "a", "--tokenizer t >/dev/full"), "cannot write");
}

int main(void) {
    setenv("HF_HUB_OFFLINE", "1", true);
    const struct CMUnitTest tests[] = {
        TEST(ids_are_those_of_the_libraries),
        TEST(the_earliest_merge_goes_first_and_then_the_leftmost),
        TEST(added_tokens_are_cut_out_leftmost_and_longest),
        TEST(a_megabyte_can_be_one_word),
        TEST(a_long_words_end_can_change_its_start),
        TEST(threads_share_a_tokenizer_and_cache_words_correctly),
        TEST(text_must_be_utf8_unless_the_tokens_are_bytes),
        TEST(nfc_is_applied_between_special_tokens),
        TEST(other_kinds_are_refused_by_name),
        TEST(patterns_that_could_be_misread_are_refused),
        TEST(other_files_are_refused),
        TEST(what_is_not_applied_is_noted),
        TEST(bos_and_eos_come_from_the_config),
        TEST(a_rank_file_has_256_special_tokens),
        TEST(the_fingerprint_follows_the_ids_and_not_the_layout),
        TEST(a_saved_tokenizer_opens_the_same),
        TEST(a_run_or_a_cached_model_names_a_tokenizer),
        TEST(the_command_prints_ids_and_decodes_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
