// `moxie data` as users see it: its summary, its samples and the datasets that it writes.
#include <unistd.h>

#include "support/datasets.h"
#include "support/process.h"
#include "support/tokenizers.h"

static void write_chats(void) {
    write_tokenizer("glm", GLM_SPECIALS);
    write_text("chats.jsonl",
               "{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\\u001b[2J\"}, "
               "{\"role\": \"assistant\", \"content\": \"Hello\"}, {\"role\": \"user\", "
               "\"content\": \"2+2?\"}, "
               "{\"role\": \"assistant\", \"content\": \"4\"}]}\n"
               "{\"prompt\": \"Name?\", \"completion\": \"Moxie\"}\n");
}

static void assert_json(const json_t *value, const char *expected) {
    assert_string_equal(keep(json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY)), expected);
}

static const json_t *item(const json_t *object, const char *key, size_t index) {
    return json_array_get(json_object_get(object, key), index);
}

static void it_shows_each_reply_and_its_stop_as_learned(void **state) {
    write_chats();
    const char *output = run_moxie(0, "data data.path=chats.jsonl data.tokenizer=glm --show 9");
    assert_contains(output, "chat format    glm-5");
    assert_contains(output, "conversations  2, of");
    assert_contains(output, "  masked   \"[gMASK]<sop><|user|>Hi\\u001B[2J<|assistant|>");
    assert_contains(output, "  learned  \"Hello<|user|>\"\n  masked   \"2+2?<|assistant|>");
    assert_contains(output, "  learned  \"4<|user|>\"\n\nconversation 2: ");
    assert_contains(output, "  learned  \"Moxie<|user|>\"\n");
}

static void its_json_has_counts_ids_and_masks(void **state) {
    write_text("a.jsonl", "{\"text\": \"ab\"}\n{\"text\": \"cdé\"}\n{\"text\": \"efghijkl\"}");
    json_t *report =
        data_report("data.path=a.jsonl train.seq_len=2 data.validation=0.25 train.epochs=4 "
                    "train.global_batch=2 --first 2 --tokens 3");
    json_t *part = json_array_get(json_object_get(report, "parts"), 0);
    json_object_del(part, "paths");
    assert_json(report,
                "{\"version\":1,\"tokenizer\":\"bytes\",\"tokenizer_size\":256,\"chat\":"
                "null,\"documents\":3,"
                "\"tokens\":17,\"learned_tokens\":17,\"seq_len\":2,\"steps\":12,\"problem\":null,"
                "\"parts\":[{\"share\":1.0,\"kind\":\"documents\","
                "\"documents\":3,\"tokens\":17,\"learned_tokens\":17,\"shortest\":3,"
                "\"longest\":9,\"training\":{\"tokens\":13,"
                "\"sequences\":6},\"held_out\":{\"tokens\":4,\"sequences\":2},\"epochs\":4."
                "0}],\"validation\":[],\"samples\":[{\"kind\":\"document\","
                "\"number\":2,\"tokens\":5,\"ids\":[99,100,195],\"mask\":[1,1,1],\"spans\":"
                "[{\"learned\":true,\"tokens\":3,"
                "\"text\":\"cd\xEF\xBF\xBD\"}]}]}");
    json_decref(report);
}

static void its_sequences_are_those_of_training(void **state) {
    write_chats();
    write_corpus("text");
    const char *settings = "data.path=chats.jsonl,text data.weights=1,1 data.tokenizer=glm "
                           "train.seq_len=80 data.validation=0";
    json_t *report = data_report(text_of("%s --sequences --first 3 --show 4", settings));
    Data data = data_open(dataset_open, settings);
    assert_int_equal(json_array_size(json_object_get(report, "samples")), 4);
    for (size_t i = 0; i < 4; i++) {
        const Batch *batch = data_fetch(&data, dataset_training, 2 + (int64_t)i);
        const json_t *sample = item(report, "samples", i);
        for (size_t t = 0; t < 80; t++) {
            assert_int_equal(json_integer_value(item(sample, "ids", t)), batch->ids[t]);
            assert_int_equal(json_integer_value(item(sample, "targets", t)), batch->targets[t]);
            assert_int_equal(json_integer_value(item(sample, "positions", t)), batch->positions[t]);
            assert_int_equal(json_integer_value(item(sample, "mask", t)),
                             t && batch->targets[t - 1] != NO_TARGET);
        }
    }
    data_close(&data);
    json_decref(report);
}

static void it_shows_data_that_the_settings_could_not_train_on(void **state) {
    write_chats();
    static const char *const CASES[][2] = {{"train.seq_len=4", "no conversation fits"},
                                           {"tiny", "model.vocab_size is 256"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *settings = text_of("data.path=chats.jsonl data.tokenizer=glm %s", CASES[i][0]);
        json_t *report = data_report(settings);
        assert_contains(json_string_value(json_object_get(report, "problem")), CASES[i][1]);
        assert_non_null(item(report, "samples", 0));
        json_decref(report);
        assert_contains(run_moxie(2, "data %s --sequences", settings), CASES[i][1]);
    }
}

static void it_replaces_only_its_own_dataset_and_only_with_a_whole_one(void **state) {
    assert_ok(folder_create("my data", &error));
    write_text("my data/a.jsonl", "{\"text\": \"one\"}");
    for (int again = 0; again < 2; again++) { // its output lies among its inputs
        assert_contains(run_moxie(0, "data data.path=my\tdata --out ./my\tdata/new/set.bin"),
                        "wrote 4 tokens");
        assert_string_equal(documents_of("data.path=my\tdata/new/set"), "one\n|");
    }
    write_text("my data/b.jsonl", "{\"text\": \"two\"}\n{");
    assert_contains(run_moxie(2, "data data.path=my\tdata --out my\tdata/new/set"), "b.jsonl:2: ");
    assert_string_equal(documents_of("data.path=my\tdata/new"), "one\n|");
    write_text("theirs.bin", "precious");
    assert_contains(run_moxie(2, "data data.path=my\tdata/a.jsonl --out theirs"),
                    "was not written by Moxie");
    assert_string_equal(read_file("theirs.bin", NULL), "precious");

    static const char *const THEIRS[] = {".bin", ".idx", ".mask", ".moxie.json", ".bin.partial"};
    for (size_t i = 0; i < COUNT_OF(THEIRS); i++) { // beside what Moxie did write
        run_moxie(0, "data data.path=my\tdata/a.jsonl --out set%zu", i);
        const char *path = text_of("set%zu%s", i, THEIRS[i]);
        write_text(path, "precious");
        assert_contains(run_moxie(2, "data data.path=my\tdata/a.jsonl --out set%zu", i),
                        "was not written by Moxie");
        assert_string_equal(read_file(path, NULL), "precious");
    }

    assert_ok(folder_create("texts", &error));
    write_text("texts/a", "one");
    for (int again = 0; again < 2; again++)
        assert_contains(run_moxie(0, "data data.path=texts data.format=text --out texts/set"),
                        "wrote 3 tokens");
}

static void bad_arguments_exit_2(void **state) {
    static const char *const CASES[][2] = {
        {"", "set data.path=FILE"},
        {"a.jsonl", "for data, use data.path=FILE"},
        {"data.path=a.jsonl data.mock=true", "and data.mock=false"},
        {"data.path=a.jsonl --show many", "--show needs a whole number"},
        {"data.path=a.jsonl --first 2", "the last document is number 1"},
        {"data.path=a.jsonl --sequences --tokens 5", "cannot be used with --sequences"},
        {"data.path=a.jsonl --out new/", "such as new/data"},
        {"data.path=a.jsonl --out a.jsonl", "a.jsonl is a file"},
        {"data.path=a.jsonl,a.jsonl data.weights=1,2 --out set",
         "cannot be used with data.weights"},
        {"data.path=" FIXTURES "/data_v1/text --out set", "is prepared already"},
    };
    write_text("a.jsonl", "{\"text\": \"one\"}\n");
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_contains(run_moxie(2, "data %s", CASES[i][0]), CASES[i][1]);
    assert_false(path_exists("new") || path_exists("set.bin"));

    assert_ok(folder_create("caf\xE9", &error));
    assert_int_equal(chdir("caf\xE9"), 0);
    assert_contains(run_moxie(2, "data data.path=../a.jsonl"), "is not valid UTF-8");
    assert_int_equal(chdir(".."), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(it_shows_each_reply_and_its_stop_as_learned),
        TEST(its_json_has_counts_ids_and_masks),
        TEST(its_sequences_are_those_of_training),
        TEST(it_shows_data_that_the_settings_could_not_train_on),
        TEST(it_replaces_only_its_own_dataset_and_only_with_a_whole_one),
        TEST(bad_arguments_exit_2),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
