// Tests files and keys that lie among the data, and must be neither trained on nor silently lost.
#include "support/datasets.h"
#include "support/process.h"

#define DATA "data train.threads=1 data.cache=.cache train.seq_len=128 "

static void write_sums(const char *path, int count, const char *more) {
    FILE *file = fopen(path, "w");
    for (int i = 0; i < count; i++)
        fprintf(file, "{\"prompt\": \"%d\", \"completion\": \"is_%d_\"%s}\n", i, i, more);
    fclose(file);
}

static void a_line_of_another_split_is_not_trained_on(void **state) {
    write_sums("a.jsonl", 30, ", \"split\": \"train\"");
    write_sums("b.jsonl", 3, ", \"split\": \"test\"");
    run_moxie(0, DATA "data.path=a.jsonl data.validation_path=b.jsonl");
    assert_contains(run_moxie(2, DATA "data.path=b.jsonl"), "not for training");
    run_moxie(0, DATA "data.path=b.jsonl data.ignore_keys=split");
}

static void a_reply_beside_a_text_is_not_dropped(void **state) {
    write_text("lost.jsonl", "{\"text\": \"2+2?\", \"response\": \"four\"}\n");
    write_text("whole.jsonl", "{\"text\": \"2+2? four\", \"output\": \"four\\n\"}\n");
    assert_contains(run_moxie(2, DATA "data.path=lost.jsonl"), "would not be trained on");
    run_moxie(0, DATA "data.path=lost.jsonl data.field=text");
    run_moxie(0, DATA "data.path=whole.jsonl");
}

static void runs_and_reports_in_a_folder_are_skipped(void **state) {
    assert_ok(folder_create("all", &error));
    write_corpus("all/book.txt");
    const char *train = "train " SMALL_MODEL "train.threads=1 data.cache=.cache data.path=all";
    run_moxie(0, "%s train.steps=1 out=all/first", train);
    run_moxie(0, "%s train.steps=1 out=all/second", train);
    run_moxie(0, "report all/first all/second --out all/report.html");
    assert_contains(run_moxie(0, "%s train.steps=2 out=all/first", train), "resuming");
}

// This keeps a run that continues another, on edited data, from validating on its training data.
static void lines_that_are_added_or_removed_leave_the_split_as_it_was(void **state) {
    const char *trained[2];
    for (int i = 0; i < 2; i++) {
        write_sums("sums.jsonl", i ? 130 : 100, "");
        if (i)
            write_text("sums.jsonl", strchr(read_file("sums.jsonl", NULL), '\n') + 1);
        trained[i] = run_moxie(0, DATA "data.path=sums.jsonl --sequences --show 200 --json");
    }
    int held_out = 0;
    for (int i = 1; i < 100; i++) {
        const char *reply = text_of("is_%d_", i);
        assert_int_equal(!strstr(trained[0], reply), !strstr(trained[1], reply));
        held_out += !strstr(trained[0], reply);
    }
    assert_in_range(held_out, 1, 11);
}

static void a_files_split_does_not_depend_on_other_files(void **state) {
    write_sums("sums.jsonl", 100, "");
    write_text("first.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    const char *show = "--sequences --show 200 --json",
               *alone = run_moxie(0, DATA "data.path=sums.jsonl %s", show),
               *second =
                   run_moxie(0, DATA "data.path=first.jsonl,sums.jsonl train.seq_len=512 %s", show);
    for (int i = 0; i < 100; i++)
        assert_int_equal(!strstr(alone, text_of("is_%d_", i)),
                         !strstr(second, text_of("is_%d_", i)));

    FILE *file = fopen("book.txt", "w");
    for (int i = 0; i < 6000; i++)
        fprintf(file, "%d ", i);
    fclose(file);
    write_text("first.txt", text_of("%0999d", 1));
    Data own = data_open(dataset_open, "data.path=book.txt train.seq_len=128"),
         beside = data_open(dataset_open, "data.path=first.txt,book.txt train.seq_len=320");
    const Ranges *held = &own.dataset.components->validation,
                 *other = &beside.dataset.components->validation;
    const int64_t shift =
        beside.dataset.components->corpus.size - own.dataset.components->corpus.size;
    assert_true(held->total > 1000);
    for (int64_t i = 1; i <= held->total; i++)
        assert_int_equal(ranges_contiguous(held, held->total - i, 1).first + shift,
                         ranges_contiguous(other, other->total - i, 1).first);
    data_close(&own);
    data_close(&beside);
}

static void logs_backups_keys_scripts_and_tests_are_not_trained_on(void **state) {
    static const char *const PATTERNS[] = {"train.log",    "book.txt~", "key.pem",      "prep.py",
                                           "TestData.txt", "hf_token",  "passwords.txt"};
    assert_ok(folder_create("all", &error));
    write_corpus("all/book.txt");
    for (size_t i = 0; i < COUNT_OF(PATTERNS); i++)
        write_text(text_of("all/%s", PATTERNS[i]), text_of("STRAY %zu", i));
    write_text("all/database.txt", "postgres://STRAY:word@db/main");
    write_text("all/openai_key.txt", "STRAY");
    write_text("all/todo.txt", "STRAY: use sk-0000aaaa0000aaaa0000");
    assert_lacks(run_moxie(0, DATA "data.path=all --show 9"), "STRAY");
    assert_lacks(run_moxie(0, DATA "data.path=all/[a-z]*.txt --show 9"), "STRAY");
    assert_contains(run_moxie(0, DATA "data.path=all/train.log"), "STRAY");
    tree_remove("all", "book.txt");
    write_corpus("all/model.py");
    assert_contains(run_moxie(0, DATA "data.path=all --show 9"), "STRAY 3");
}

static void what_a_run_learned_is_not_evaluated_as_held_out(void **state) {
    assert_ok(folder_create("all", &error));
    write_corpus("all/train.txt");
    write_text("all/test.txt", "Thirty-nine bytes, in three sequences.\n");
    write_text("held.txt", "Twenty-one bytes only");
    const char *usual = "train.steps=1 train.threads=1 data.cache=.cache data.path=all/train.txt";
    run_moxie(0, "train " SMALL_MODEL "%s data.validation_path=held.txt out=first", usual);
    run_moxie(0, "train model.weights=first %s out=second", usual);
    assert_contains(run_moxie(0, "eval second"), "on 20 held-out tokens");
    assert_contains(run_moxie(0, "eval second data.path=all data.cache=.cache"), "on 38 tokens");
}

static void the_lines_of_one_dialogue_stay_in_one_split(void **state) {
    enum { DIALOGUES = 60, TURNS = 3 };
    FILE *file = fopen("turns.jsonl", "w");
    for (int line = 0; line < DIALOGUES * TURNS; line++) {
        for (int turn = 0; turn <= line % TURNS; turn++)
            fprintf(file,
                    "%s{\"role\": \"user\", \"content\": \"?\"}, "
                    "{\"role\": \"assistant\", \"content\": \"is_%d_%d_\"}",
                    turn ? ", " : "{\"messages\": [", line / TURNS, turn);
        fputs("]}\n", file);
    }
    fclose(file);
    const char *trained =
        run_moxie(0, DATA "data.path=turns.jsonl train.seq_len=256 --sequences --show 400 --json");
    int held_out = 0;
    for (int i = 0; i < DIALOGUES; i++) {
        const bool is_held = !strstr(trained, text_of("is_%d_0_", i));
        assert_int_equal(!strstr(trained, text_of("is_%d_2_", i)), is_held);
        held_out += is_held;
    }
    assert_in_range(held_out, 1, DIALOGUES / 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_line_of_another_split_is_not_trained_on),
        TEST(a_reply_beside_a_text_is_not_dropped),
        TEST(runs_and_reports_in_a_folder_are_skipped),
        TEST(lines_that_are_added_or_removed_leave_the_split_as_it_was),
        TEST(a_files_split_does_not_depend_on_other_files),
        TEST(logs_backups_keys_scripts_and_tests_are_not_trained_on),
        TEST(what_a_run_learned_is_not_evaluated_as_held_out),
        TEST(the_lines_of_one_dialogue_stay_in_one_split),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
