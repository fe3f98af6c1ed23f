// Tests that the same rows give the same tokens in every file format, and that errors name the row.
#include <sys/stat.h>

#include "io/data/rows.h"
#include "support/datasets.h"
#include "support/process.h"
#include "support/tokenizers.h"

#define ROWS FIXTURES "/rows/"

static const char DOCUMENTS[] = "one\n|twö \"2\"\n\n|007\n|NA\n|a,b\t\\\r\n\x01\n|one\n|";

static void need_arrow(void) {
    if (!path_exists(keep(path_beside(MOXIE, "lib/moxie/arrow_reader.so"))))
        skip(); // the build had no network
}

static void copy_file(const char *from, const char *to) {
    int64_t size;
    const char *bytes = read_file(from, &size);
    write_bytes(to, bytes, (size_t)size);
}

static const char *documents_in(const char *name, const char *content) {
    write_text(name, content);
    return documents_of(text_of("data.path=%s", name));
}

static void assert_file_refused(const char *name, const char *content, const char *message) {
    write_text(name, content);
    assert_data_refused(text_of("data.path=%s", name), message);
}

static void csv_reads_alike_however_it_is_saved(void **state) {
    static const char *const FILES[][2] = {
        {"a.csv", "text\none\n\"twö \"\"2\"\"\n\"\n007\nNA\n\"a,b\t\\\r\n\x01\"\none\n"},
        {"a.CSV",
         "\xEF\xBB\xBFText,id\r\none,1\r\n\"twö \"\"2\"\"\n\",2\r\n,\r\n \r\n007,\r\nNA,4,,\r\n"
         "\"a,b\t\\\r\n\x01\",5\r\n\xEF\xBB\xBFText,id\r\none,6"},
        {"b.csv",
         ";text\r0;one\r1;\"twö \"\"2\"\"\n\"\r2;007\r3;NA\r4;\"a,b\t\\\r\n\x01\"\r5;one\r"},
        {"c.csv",
         "sep=:\nid:text\n:one\n:\"twö \"\"2\"\"\n\"\n:007\n:NA\n:\"a,b\t\\\r\n\x01\"\n:one"},
        {"d.csv",
         "id, text\n1, one\n2, \"twö \"\"2\"\"\n\"\n3, 007\n4, NA\n5, \"a,b\t\\\r\n\x01\"\n6, one"},
        {"a.tsv", "\nid, or name\ttext\n\tone\n\t\"twö "
                  "\"\"2\"\"\n\"\n\t007\n\tNA\n\t\"a,b\t\\\r\n\x01\"\n\tone\n"},
    };
    for (size_t i = 0; i < COUNT_OF(FILES); i++)
        assert_string_equal(documents_in(FILES[i][0], FILES[i][1]), DOCUMENTS);
    write_gzip("a.csv.gz", FILES[0][1]);
    write_zstd("a.tsv.zst", FILES[5][1]);
    write_text("table.txt", FILES[5][1]);
    assert_string_equal(documents_of("data.path=a.csv.gz"), DOCUMENTS);
    assert_string_equal(documents_of("data.path=a.tsv.zst"), DOCUMENTS);
    assert_string_equal(documents_of("data.path=table.txt data.format=tsv"), DOCUMENTS);
    assert_string_equal(documents_in("e.csv", "text,id\n a 5\" nail ,1\n"), " a 5\" nail \n|");
}

static void malformed_csv_is_refused_with_its_row(void **state) {
    static const char *const CASES[][2] = {
        {"text,id\r\n\"a\r\nb\",1\r\n\r\nc,d,2\r\n", "a.csv: row 4: it has more cells than the 2"},
        {"text,id\na,1\nb\nc,3\n", "a.csv: row 3: it has 1 of the 2 cells"},
        {"text\na\n\"b\nc\n",
         "a.csv: row 3: a cell starts with a double quote that is never closed"},
        {"text\n\"a\nb\n\"c\"\n", "a.csv: row 2: a cell starts with a double quote, but has text"},
        {"text,text\na,b\n", "a.csv: row 1: two columns are named `text`"},
        {"text\na\ncaf\xE9\n", "a.csv: row 3: this is not UTF-8"},
        {"text\n", "a.csv has no rows"},
        {"A title,\ntext,id\n", "remove any title above that row"},
        {"messages\n\"[{'role': 'user'}]\"\n", "a.csv: row 2: `messages` is a string of Python"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_file_refused("a.csv", CASES[i][0], CASES[i][1]);
}

static void json_reads_alike_in_an_array_or_with_any_line_ends(void **state) {
    static const char *const FILES[] = {
        "[{\"text\":\"a]\"},{\"text\":\"\\\"},\\\\\"}]",
        ("\xEF\xBB\xBF\r\n[\r\n {\r\n  \"text\": \"a]\",\r\n  \"b\": [{}]\r\n },\r\n {\"text\": "
         "\"\\\"},\\\\\"}\r\n]\r\n"),
        "[\"a]\", \"\\\"},\\\\\"]",
        "[{\"text\":\"a]\"}]\n[]\n[{\"text\":null},{\"text\":\"\\\"},\\\\\"}]\n",
        "{\n  \"text\": \"a]\"\n}\n{\n  \"text\": \"\\\"},\\\\\"\n}\n",
        "{\"text\":\"a]\"}\r\r{\"b\":\r{},\r\"text\":\"\\\"},\\\\\"}\r"};
    for (size_t i = 0; i < COUNT_OF(FILES); i++)
        assert_string_equal(documents_in("a.json", FILES[i]), "a]\n|\"},\\\n|");
    assert_string_equal(documents_in("unnamed", FILES[5]), "a]\n|\"},\\\n|");
    write_gzip("array", FILES[0]);
    assert_data_refused("data.path=array", "set data.format=json");
    assert_string_equal(documents_of("data.path=array data.format=json"), "a]\n|\"},\\\n|");

    static const char *const CASES[][2] = {
        {"[{\"text\":\"a\"},{\"text\":\"b\"}", "a.json: row 3: invalid JSON: the file ends early"},
        {"[{\"text\":\"a\"},{\"text\":\"b", "a.json: row 2: invalid JSON: the file ends early"},
        {"[{\"text\":\"a\"} {\"text\":\"b\"}]", "a.json: row 2: invalid JSON: expected a comma"},
        {"[{\"text\":\"a\"},{\"text\":\"b\n\"}]",
         "a.json: row 2: invalid JSON: a string has a line"},
        {"[{\"text\":\"a\"},{text:1}]", "a.json: row 2: invalid JSON"},
        {"[{\"text\":\"a\"},7]", "a.json: row 2: expected a JSON object"},
        {"{\"text\":\"a\"}\r{\"text\":\"b\"}\r{\"text\":1}\r", "a.json:3: \"text\" must be"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_file_refused("a.json", CASES[i][0], CASES[i][1]);
}

static void append_text(Bytes *bytes, const char *text) {
    bytes_append(bytes, text, strlen(text));
}

// Rows, quotes and escapes then lie across the readers' block boundaries.
static void random_rows_give_the_same_tokens_in_every_text_format(void **state) {
    static const char *const PIECES[] = {"a",  " ",  "\"", "\\", ",", "\t",
                                         "\n", "\r", "]",  "}",  "{", "ö"};
    static const char *const NAMES[] = {"a.jsonl", "cr.jsonl", "a.json", "a.csv", "a.tsv"},
                             *const STARTS[] = {"", "", "[", "text,id\r\n", "text\tid\r"},
                             *const ENDS[] = {"}\n", "}\r", "},\n", "\",1\r\n", "\"\t1\r"};
    Bytes files[COUNT_OF(NAMES)] = {0}, expected = {0};
    for (size_t f = 0; f < COUNT_OF(NAMES); f++)
        append_text(&files[f], STARTS[f]);
    for (uint64_t counter = 0, row = 0; row < 20000; row++) {
        Bytes text = {0}, quoted = {0};
        append_text(&quoted, "\"");
        for (int64_t left = row == 9000 ? 300000 : draw(&counter, 1, 30); left; left--) {
            const char *piece = PIECES[draw(&counter, 0, COUNT_OF(PIECES) - 1)];
            append_text(&text, piece);
            append_text(&quoted, *piece == '"' ? "\"\"" : piece);
        }
        for (size_t f = 0; f < COUNT_OF(NAMES); f++) {
            if (f < 3) {
                append_text(&files[f], "{\"text\": ");
                append_json_string(&files[f], text.data, text.size);
            } else {
                bytes_append(&files[f], quoted.data, quoted.size);
            }
            append_text(&files[f], ENDS[f]);
        }
        bytes_append(&expected, text.data, text.size);
        append_text(&expected, "\n|");
        bytes_free(&text);
        bytes_free(&quoted);
    }
    files[2].data[files[2].size - 2] = ']';
    bytes_append(&expected, "", 1);
    for (size_t f = 0; f < COUNT_OF(NAMES); f++) {
        write_bytes(NAMES[f], keep(files[f].data), files[f].size);
        const char *read = documents_of(text_of("data.path=%s train.threads=2", NAMES[f]));
        CHECK(strcmp(read, expected.data) == 0, "%s differs", NAMES[f]);
    }
    bytes_free(&expected);
    memcpy(files[3].data + files[3].size - 4, "\r\n\r\n", 4);
    write_bytes("a.csv", files[3].data, files[3].size);
    assert_data_refused("data.path=a.csv", "a.csv: row 20001: it has 1 of the 2 cells");
}

static void parquet_and_arrow_give_the_tokens_of_json_lines(void **state) {
    need_arrow();
    static const char *const TEXTS[] = {"jsonl",
                                        "none.parquet",
                                        "snappy.parquet",
                                        "gzip.parquet",
                                        "zstd.parquet",
                                        "lz4.parquet",
                                        "brotli.parquet",
                                        "binary.parquet",
                                        "dictionary.parquet",
                                        "checksums.parquet",
                                        "stream.arrow",
                                        "file.arrow"};
    for (size_t i = 0; i < COUNT_OF(TEXTS); i++)
        assert_string_equal(documents_of(text_of("data.path=" ROWS "documents.%s", TEXTS[i])),
                            DOCUMENTS);
    static const char *const CHATS[] = {"structs", "strings", "items", "json_type"};
    const char *expected = documents_of("data.chat=glm-5.1 data.path=" ROWS "chats.jsonl");
    assert_contains(expected, "9007199254740993");
    for (size_t i = 0; i < COUNT_OF(CHATS); i++)
        assert_string_equal(
            documents_of(text_of("data.chat=glm-5.1 data.path=" ROWS "chats.%s.parquet", CHATS[i])),
            expected);

    // A file's name is neither a pattern nor SQL, and its content decides its format.
    copy_file(ROWS "documents.gzip.parquet", "it's[1]*.gzip");
    assert_string_equal(documents_of("data.path=./it's[1]*.gzip"), DOCUMENTS);
}

static void every_column_type_becomes_json(void **state) {
    need_arrow();
    RowReader reader;
    Bytes lines = {0};
    assert_ok(rows_open(&reader, ROWS "types.parquet", ROWS_PARQUET, &error) &&
              rows_read(&reader, 1000, &lines, &(int64_t){0}, &error));
    bytes_append(&lines, "", 1);
    assert_string_equal(
        keep(lines.data),
        double_quoted("{'maps':[{'from':'human','value':null}],'small':-3,"
                      "'huge':'18446744073709551615','single':[0.1,null],"
                      "'double':1e+22,'flag':false,'day':'2024-02-29','price':'1.50',"
                      "'image':{'bytes':{'binary_bytes':4}},'nothing':null}\n"));
    rows_close(&reader);
}

static void damaged_parquet_is_refused(void **state) {
    need_arrow();
    int64_t size;
    char *bytes = read_file(ROWS "documents.checksums.parquet", &size);
    write_bytes("cut.parquet", bytes, (size_t)size - 10);
    assert_data_refused("data.path=cut.parquet", "cut.parquet cannot be read from row 1 on");
    *(char *)memmem(bytes, (size_t)size, "007", 3) = '1';
    write_bytes("changed.parquet", bytes, (size_t)size);
    assert_data_refused("data.path=changed.parquet", "CRC");
    assert_data_refused("data.path=" ROWS "null_answer.parquet",
                        "null_answer.parquet: row 4: `answer` is null");
    assert_data_refused("data.path=" ROWS "empty.parquet", "has no rows");
    assert_file_refused("a.parquet", "version https://git-lfs.github.com/spec/v1\n",
                        "git lfs pull");
    assert_file_refused("a.parquet", "<html>Sign in</html>",
                        "does not start as a Parquet file does");
}

static void a_downloaded_dataset_is_read_by_its_splits(void **state) {
    need_arrow();
    assert_ok(folder_create("set/data", &error));
    write_text("set/README.md", "# A dataset");
    write_text("set/logo.png", "\x89PNG\r\n\x1a\n");
    copy_file(ROWS "documents.zstd.parquet", "set/data/train-00000-of-00002.parquet");
    copy_file(ROWS "empty.parquet", "set/data/train-00001-of-00002.parquet");
    assert_string_equal(documents_of("data.path=set"), DOCUMENTS);
    copy_file(ROWS "types.parquet",
              "set/data/test-00000-of-00001.parquet"); // which would be refused
    write_text("set/data/validation.csv", "text\nheld out\n");
    assert_string_equal(documents_of("data.path=set"), DOCUMENTS);
    assert_contains(notes_of("data.path=set"), "held out 1 file named for validation");

    copy_file(ROWS "documents.zstd.parquet", "copy.parquet");
    assert_contains(notes_of("data.path=set,copy.parquet"),
                    "copy.parquet, as it has the same content");
    assert_data_refused("data.path=copy.parquet," ROWS "documents.jsonl", "has the same rows as");

    const char *train = "train " SMALL_MODEL "data.path=set train.seq_len=4 train.threads=1";
    run_moxie(0, "%s train.steps=2 out=whole", train);
    run_moxie(0, "%s train.steps=2 train.stop_after=1 out=resumed", train);
    run_moxie(0, "%s train.steps=2 train.stop_after=null out=resumed", train);
    assert_same_metric("whole", "resumed", "loss");
    run_moxie(0, "eval whole train.threads=1 data.path=copy.parquet");
    assert_contains(
        run_moxie(0, "generate whole train.threads=1 --input copy.parquet --max-tokens 1"),
        "\"prompt_tokens\": 8");
}

static void without_arrow_parquet_is_refused_with_advice(void **state) {
    assert_ok(folder_create("alone/bin", &error));
    copy_file(MOXIE, "alone/bin/moxie");
    assert_int_equal(chmod("alone/bin/moxie", 0700), 0);
    const Outcome refused =
        finish(start_command("alone/bin/moxie data data.path=" ROWS "documents.none.parquet"));
    assert_int_equal(refused.status, 2);
    assert_contains(refused.output, "run `make` with a network connection");
}

static void version_1_reads_these_files_as_it_always_did(void **state) {
    assert_ok(folder_create("old", &error));
    write_text("old/a.csv", "text\na\n");
    write_text("old/b.json", "[{\"text\": \"b\"}]");
    write_text("old/c", "{\"text\": \"c\"}\r{\"text\": \"d\"}\r");
    write_text("old/d.jsonl", "{\"text\": \"Q A\", \"instruction\": \"Q\", \"output\": \"A\"}");
    assert_string_equal(
        documents_of("data.path=old data.version=1"),
        "text\na\n|[{\"text\": \"b\"}]|{\"text\": \"c\"}\r{\"text\": \"d\"}\r|Q A\n|");
    assert_data_refused("data.version=1 data.path=" ROWS "documents.none.parquet",
                        "data.version=1 cannot");
    assert_data_refused("data.path=old data.version=1 data.columns=text:a", "needs data.version=2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(csv_reads_alike_however_it_is_saved),
        TEST(malformed_csv_is_refused_with_its_row),
        TEST(json_reads_alike_in_an_array_or_with_any_line_ends),
        TEST(random_rows_give_the_same_tokens_in_every_text_format),
        TEST(parquet_and_arrow_give_the_tokens_of_json_lines),
        TEST(every_column_type_becomes_json),
        TEST(damaged_parquet_is_refused),
        TEST(a_downloaded_dataset_is_read_by_its_splits),
        TEST(without_arrow_parquet_is_refused_with_advice),
        TEST(version_1_reads_these_files_as_it_always_did),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
