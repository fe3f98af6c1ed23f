// Tests raw files: their formats, their errors, and the cache of their tokens.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/datasets.h"
#include "support/process.h"
#include "support/tokenizers.h"

static const char LINES[] = "{\"text\": \"one\"}\n{\"id\": 7, \"text\": \"tw\\u00f6\\n\"}\n";
static const char DOCUMENTS[] = "one\n|twö\n\n|";

static void write_utf16(const char *path, const char *ascii) {
    const size_t size = strlen(ascii);
    uint16_t *units = keep(allocate(size + 1, sizeof *units));
    units[0] = 0xFEFF;
    for (size_t i = 0; i < size; i++)
        units[i + 1] = (uint16_t)ascii[i];
    write_bytes(path, units, (size + 1) * sizeof *units);
}

// Returns JSON Lines that span several chunks, with `bad` as line number `bad_line`.
static const char *many_lines(int count, int bad_line, const char *bad) {
    Bytes text = {0};
    for (int line = 1; line <= count; line++) {
        char *at = bytes_reserve(&text, 200);
        text.size +=
            (size_t)(line == bad_line ? snprintf(at, 200, "%s\n", bad)
                                      : snprintf(at, 200,
                                                 "{\"text\": \"the router sends token %d to each "
                                                 "expert, and then the next one\"}\n",
                                                 line));
    }
    return keep(text.data);
}

static void json_lines_read_alike_however_they_are_saved(void **state) {
    write_text("plain.jsonl", LINES);
    write_text("UPPER.JSONL", LINES);
    write_text("lines.json", LINES);
    write_text("no extension", LINES);
    write_gzip("a.jsonl.gz", LINES);
    write_gzip("misnamed.jsonl", LINES);
    write_zstd("a.json.zst", LINES);
    write_utf16("wide.jsonl", LINES);
    write_text("windows.jsonl", "\xEF\xBB\xBF\r\n {\"text\": \"one\"} \r\n\r\n{\"hash\": "
                                "18446744073709551616, \"text\": \"twö\\n\"}");
    static const char *const PATHS[] = {"plain.jsonl",   "UPPER.JSONL", "lines.json",
                                        "no\textension", "a.jsonl.gz",  "misnamed.jsonl",
                                        "a.json.zst",    "wide.jsonl",  "windows.jsonl"};
    for (size_t i = 0; i < COUNT_OF(PATHS); i++)
        assert_string_equal(documents_of(text_of("data.path=%s", PATHS[i])), DOCUMENTS);
}

static void numbers_beside_the_text_may_be_any_that_python_writes(void **state) {
    write_text("a.jsonl", "{\"a\": NaN, \"text\": \"\\\"NaN\\\\\", \"b\": [-Infinity, Infinity]}");
    assert_string_equal(documents_of("data.path=a.jsonl"), "\"NaN\\\n|");
    write_text("chat.jsonl",
               "{\"prompt\": \"a\", \"completion\": \"b\", \"score\": NaN}\n"
               "{\"prompt\": \"a\", \"completion\": \"b\", \"tools\": [{\"most\": NaN}]}");
    assert_data_refused("data.path=chat.jsonl", "chat.jsonl:2: invalid JSON");
}

static void settings_choose_the_format_and_the_field(void **state) {
    write_text("a.txt", LINES);
    write_text("a.jsonl", LINES);
    write_text("code.jsonl",
               "{\"content\": \"x\", \"text\": 1}\n{\"content\": \"\"}\n{\"content\": \"y\"}");
    assert_data_refused("data.path=a.txt", "set data.format=jsonl");
    assert_string_equal(documents_of("data.path=a.txt data.format=jsonl"), DOCUMENTS);
    assert_string_equal(documents_of("data.path=a.jsonl data.format=text"), text_of("%s|", LINES));
    assert_string_equal(documents_of("data.path=code.jsonl data.field=content"), "x\n|y\n|");
    assert_contains(notes_of("data.path=code.jsonl data.field=content"),
                    "left out 1 empty document");
    assert_contains(notes_of("data.path=a.txt data.format=text data.field=content"),
                    "data.field has no effect");
    assert_contains(notes_of("data.path=a.jsonl data.chat=glm"), "data.chat has no effect");
}

// There are too many files to map one by one, but the tokens must be the same as if they were.
static void thousands_of_text_files_read_as_a_few_do(void **state) {
    assert_ok(folder_create("all/a", &error) && folder_create("all/b", &error));
    for (int i = 0; i < 4200; i++)
        write_text(text_of("all/%c/%d", i % 2 ? 'a' : 'b', i), text_of("%d\r\n\xff", i));
    write_text("all/a/last", "one more");
    Data data = data_open(dataset_open, "data.path=all");
    assert_int_equal(data.dataset.components->corpus.count, 1);
    data_close(&data);
    data = data_open(dataset_open, "data.path=all/a,all/b");
    assert_int_equal(data.dataset.components->corpus.count, 2101 + 1);
    data_close(&data);
    assert_int_equal(order_of("data.path=all data.isolate_documents=true"),
                     order_of("data.path=all/a,all/b data.isolate_documents=true"));
}

static void a_folder_joins_its_files_by_name(void **state) {
    write_tokenizer("bpe", CHATML_SPECIALS);
    assert_ok(folder_create("all/b", &error));
    write_text("all/a.txt", "A");
    write_gzip("all/b/1.txt.gz", "B1");
    write_zstd("all/b/2.jsonl.zst", "{\"text\": \"B2\"}\n{\"text\": \"B3\"}");
    write_text("all/b/empty", "");
    assert_string_equal(documents_of("data.path=all"), "A|B1|B2\n|B3\n|");
    assert_string_equal(documents_of("data.path=all/*/*.zst,all/?.txt"), "B2\n|B3\n|A|");
    assert_data_refused("data.path=all/*.csv", "no file matches");
    assert_contains(notes_of("data.path=all"), "all/b/empty, as empty files are not data");
    assert_string_equal(documents_of("data.path=all/a.txt,all/b data.tokenizer=bpe"),
                        "A<280>|B1<280>|B2<280>|B3<280>|");
    assert_data_refused("data.path=all data.cache=all", "is also data.cache");
    assert_int_equal(rename("all", "all[1]"), 0);
    assert_string_equal(documents_of("data.path=all[1]/[ab]/*.zst"), "B2\n|B3\n|");
}

// Runs of spaces and added tokens are where a careless cut would show.
static void long_text_has_the_ids_of_the_whole_on_any_number_of_threads(void **state) {
    static const char *const WORDS[] = {"the",   " router", " ", "  ",     "\n",         "\n\n",
                                        "sends", "'s",      ".", "专家。", "<|im_end|>", " token"};
    write_tokenizer("bpe", CHATML_SPECIALS);
    Bytes text = {0};
    for (uint64_t counter = 0; text.size < 900000;) {
        const char *word = WORDS[draw(&counter, 0, COUNT_OF(WORDS) - 1)];
        bytes_append(&text, word, strlen(word));
    }
    Tokenizer *tokenizer = tokenizer_open("bpe", NULL, &(Error){0});
    Encoder *encoder = encoder_create(tokenizer);
    Tokens expected = {0};
    assert_ok(encoder_encode(encoder, text.data, text.size, &expected, &error));
    tokens_append(&expected, FIRST_SPECIAL);
    bytes_append(&text, "", 1);
    write_text("1", text.data);
    write_gzip("2", text.data);
    write_zstd("3", text.data);
    for (int i = 1; i <= 3; i++) {
        Data data = data_open(dataset_open,
                              text_of("data.path=%d data.tokenizer=bpe train.threads=%d", i, i));
        const Corpus *corpus = &data.dataset.components->corpus;
        assert_int_equal(corpus->size, expected.count);
        int32_t *ids = keep(allocate(expected.count, sizeof *ids));
        corpus_read(corpus, 0, corpus->size, ids);
        assert_true(memcmp(ids, expected.ids, expected.count * sizeof *ids) == 0);
        data_close(&data);
    }
    tokens_free(&expected);
    encoder_free(encoder);
    tokenizer_close(tokenizer);
    bytes_free(&text);
}

static void a_bad_line_is_reported_with_its_number(void **state) {
    static const char *const CASES[][2] = {
        {"{\"text\": \"open", "invalid JSON"},
        {"{\"text\": \"a\",", "invalid JSON: the line ends early"},
        {"{\"text\": \"\xFF\"}", "this is not UTF-8"},
        {"{\"text\": a}", "invalid JSON at column"},
        {"\"text\"", "expected a JSON object"},
        {"{\"text\": 5}", "\"text\" must be a string"},
        {"{\"id\": 1, \"body\": \"a\"}", "there is no \"text\" among its keys (id, body)"},
        {"{\"prompt\": \"a\", \"completion\": \"b\"}", "this is a conversation"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        write_text("bad.jsonl", text_of("\n%s", many_lines(3, 2, CASES[i][0])));
        assert_data_refused("data.path=bad.jsonl", text_of("bad.jsonl:3: %s", CASES[i][1]));
    }
    write_gzip("long.jsonl.gz",
               text_of("%s%s", many_lines(9000, 7001, "}"), many_lines(4000, 3999, "]")));
    for (int threads = 1; threads <= 4; threads += 3)
        assert_data_refused(text_of("data.path=long.jsonl.gz train.threads=%d", threads),
                            "long.jsonl.gz:7001: ");
    write_tokenizer("bpe", CHATML_SPECIALS);
    write_text("latin.txt", many_lines(5000, 4321, "caf\xE9"));
    assert_data_refused("data.path=latin.txt data.tokenizer=bpe data.format=text",
                        "latin.txt:4321: this is not UTF-8");
    assert_int_equal(count_files("moxie/data"), 0);
}

static void a_file_that_cannot_be_read_is_named_with_the_cause(void **state) {
    static const char *const CASES[][3] = {
        {"array", "[{\"text\": \"a\"}]", "array:1: this is a JSON array"},
        {"broken.json", "{\"text\":\n\"a\"}", "each object whole on one line"},
        {"shard-0", "{\"body\": \"a\"}\n{\"body\": \"b\"}", "shard-0:1: there is no \"text\""},
        {"blank.jsonl", "\n\r\n", "blank.jsonl has only blank lines"},
        {"empty.jsonl", "{\"text\": \"\"}", "empty.jsonl has no text"},
        {"a.zip", "PK\x03\x04...", "unpack it first"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        write_text(CASES[i][0], CASES[i][1]);
        assert_data_refused(text_of("data.path=%s", CASES[i][0]), CASES[i][2]);
    }
    for (int zstd = 0; zstd < 2; zstd++) {
        int64_t size;
        (zstd ? write_zstd : write_gzip)("whole", many_lines(2000, 0, NULL));
        const char *bytes = read_file("whole", &size);
        write_bytes("cut", bytes, (size_t)size - 3);
        assert_data_refused("data.path=cut", "cut: the compressed data is cut short");
        write_bytes("longer", bytes, (size_t)size);
        FILE *file = fopen("longer", "a");
        fputs("<html>Not found</html>", file);
        fclose(file);
        assert_data_refused("data.path=longer", "longer: the compressed data is damaged");
    }
    write_tokenizer("bpe", CHATML_SPECIALS);
    write_corpus("text");
    assert_data_refused("data.path=text data.tokenizer=bpe model.vocab_size=256",
                        "set model.vocab_size=283");
    assert_data_refused("data.path=text data.tokenizer=bpe data.cache=text/cache",
                        "data.cache: cannot create");
}

static void text_reads_alike_however_it_is_encoded(void **state) {
    write_utf16("wide.txt", "plain text");
    write_text("marked.txt", "\xEF\xBB\xBFplain text");
    write_text("log.txt", "[12:00] {a} \033[1m\f caf\xE9");
    assert_string_equal(documents_of("data.path=wide.txt"), "plain text|");
    assert_string_equal(documents_of("data.path=marked.txt"), "plain text|");
    assert_string_equal(documents_of("data.path=marked.txt data.format=text"),
                        "\xEF\xBB\xBFplain text|");
    assert_string_equal(documents_of("data.path=log.txt"), "[12:00] {a} \033[1m\f caf\xE9|");
}

static void what_is_no_plain_text_is_read_as_text_only_on_request(void **state) {
    static const char TAR[512] = {'a', '.', 't', 'x', 't', [257] = 'u', 's', 't', 'a', 'r'};
    static const struct {
        const char *name, *content, *message;
        size_t size;
    } CASES[] = {
        {"a.csv", "x,y\na,b\n", "a.csv: row 2: there is no \"text\" among its keys (x, y)"},
        {"shard", TAR, "shard is a tar archive; unpack it first", sizeof TAR},
        {"a.json", "[1, 2]", "a.json: row 1: expected a JSON object"},
        {"array.txt", "[{\"text\": \"a\"}]", "array.txt:1: this is a JSON array"},
        {"b.json", "{\n\"rows\": []}", "data.format=text reads the file as plain text"},
        {"a.ipynb", "{\"cells\": []}", "a.ipynb:1: there is no \"text\""},
        {"a.png", "\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "a.png is binary", 16},
        {"tokens", "\x11\0\x02\0\x03\0\x04\0", "tokens is binary", 8},
        {"a.pdf", "%PDF-1.7\n", "export it as plain text"},
        {"ids.bin", "abcd", "ids.bin has no .idx beside it"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const size_t size = CASES[i].size ? CASES[i].size : strlen(CASES[i].content);
        assert_ok(folder_create(text_of("%zu", i), &error));
        write_bytes(text_of("%zu/%s", i, CASES[i].name), CASES[i].content, size);
        assert_data_refused(text_of("data.path=%zu", i), CASES[i].message);
        assert_memory_equal(documents_of(text_of("data.path=%zu data.format=text", i)),
                            CASES[i].content, size);
    }
}

static bool tokenizes(const char *settings) {
    return strstr(notes_of(text_of("data.cache=cache %s", settings)), "tokenizing");
}

static void the_cache_key_covers_all_that_the_tokens_depend_on(void **state) {
    write_tokenizer("bpe", CHATML_SPECIALS);
    write_tokenizer("other", GLM_SPECIALS);
    write_text("a.jsonl", "{\"text\": \"the router\", \"title\": \"each token\"}");
    assert_true(tokenizes("data.path=a.jsonl data.tokenizer=bpe"));
    assert_int_equal(rename("a.jsonl", "b.jsonl") | rename("bpe", "moved"), 0);
    assert_false(tokenizes("data.path=b.jsonl data.tokenizer=moved train.seq_len=99 train.seed=1"));
    assert_true(tokenizes("data.path=b.jsonl data.tokenizer=other"));
    assert_true(tokenizes("data.path=b.jsonl data.tokenizer=moved data.field=title"));
    assert_true(tokenizes("data.path=b.jsonl data.tokenizer=moved data.format=text"));
    assert_true(tokenizes("data.path=b.jsonl data.tokenizer=moved data.version=1"));
    assert_true(tokenizes("data.path=b.jsonl data.tokenizer=moved data.ignore_keys=title"));
    write_text("b.jsonl", "{\"text\": \"the rooter\", \"title\": \"each token\"}");
    assert_true(tokenizes("data.path=b.jsonl data.tokenizer=moved"));
}

// The hash of a large file is cached, so an edit must invalidate it.
static void an_edit_that_keeps_size_and_time_is_noticed(void **state) {
    enum { SIZE = 5 << 20 };
    char *text = memset(keep(allocate(SIZE + 1, 1)), ' ', SIZE);
    text[snprintf(text, SIZE, "{\"text\": \"one\"}")] = '\n';
    write_text("large.jsonl", text);
    assert_string_equal(documents_of("data.path=large.jsonl"), "one\n|");
    assert_int_equal(count_files("moxie/data"), 4);
    struct stat before, after;
    assert_int_equal(stat("large.jsonl", &before), 0);
    text[11] = 'r';
    write_text("large.jsonl", text);
    do { // file timestamps are coarse
        assert_int_equal(utimensat(AT_FDCWD, "large.jsonl",
                                   (struct timespec[]){before.st_atim, before.st_mtim}, 0),
                         0);
        assert_int_equal(stat("large.jsonl", &after), 0);
    } while (memcmp(&before.st_ctim, &after.st_ctim, sizeof after.st_ctim) == 0);
    assert_string_equal(documents_of("data.path=large.jsonl"), "ore\n|");
}

static void a_damaged_entry_of_the_cache_is_made_again(void **state) {
    write_text("a.jsonl", LINES);
    assert_string_equal(documents_of("data.path=a.jsonl data.cache=cache"), DOCUMENTS);
    StringList names;
    assert_ok(folder_list("cache", &names, &error));
    assert_int_equal(names.count, 3);
    for (size_t i = 0; i < 2 * names.count; i++) {
        const char *path = text_of("cache/%s", names.items[i / 2]);
        if (i % 2)
            unlink(path);
        else
            flip_byte(path, 2);
        assert_string_equal(documents_of("data.path=a.jsonl data.cache=cache"), DOCUMENTS);
        assert_false(tokenizes("data.path=a.jsonl"));
    }
    string_list_free(&names);
}

static void processes_that_start_together_tokenize_once(void **state) {
    write_text("good.jsonl", many_lines(10000, 0, NULL));
    write_text("bad.jsonl", many_lines(10000, 9999, "{"));
    for (int bad = 0; bad < 2; bad++) {
        Process processes[3];
        for (size_t i = 0; i < COUNT_OF(processes); i++)
            processes[i] = start_moxie(text_of("data data.path=%s.jsonl", bad ? "bad" : "good"));
        int tokenized = 0;
        for (size_t i = 0; i < COUNT_OF(processes); i++) {
            const Outcome outcome = finish(processes[i]);
            assert_int_equal(outcome.status, bad ? 2 : 0);
            assert_contains(outcome.output, bad ? "bad.jsonl:9999: " : "documents      10,000,");
            tokenized += strstr(outcome.output, ", once, into") != NULL;
        }
        assert_true(bad || tokenized == 1);
        assert_int_equal(count_files("moxie/data"), 3);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(json_lines_read_alike_however_they_are_saved),
        TEST(numbers_beside_the_text_may_be_any_that_python_writes),
        TEST(settings_choose_the_format_and_the_field),
        TEST(thousands_of_text_files_read_as_a_few_do),
        TEST(a_folder_joins_its_files_by_name),
        TEST(long_text_has_the_ids_of_the_whole_on_any_number_of_threads),
        TEST(a_bad_line_is_reported_with_its_number),
        TEST(a_file_that_cannot_be_read_is_named_with_the_cause),
        TEST(text_reads_alike_however_it_is_encoded),
        TEST(what_is_no_plain_text_is_read_as_text_only_on_request),
        TEST(the_cache_key_covers_all_that_the_tokens_depend_on),
        TEST(an_edit_that_keeps_size_and_time_is_noticed),
        TEST(a_damaged_entry_of_the_cache_is_made_again),
        TEST(processes_that_start_together_tokenize_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
