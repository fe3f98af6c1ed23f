// Tests that the validation split is evenly spread, exhausts no input, and is never trained on.
#include <unistd.h>

#include "support/datasets.h"
#include "support/process.h"

enum { MOST = 4000, DIGITS = 4 };

typedef enum { CHATS, DOCUMENTS, TEXT, KINDS } Kind;

// Each item has its number between brackets.
static void append_items(const char *path, Kind kind, int first, int count) {
    FILE *file = fopen(path, "a");
    for (int i = first; i < first + count; i++)
        fprintf(file,
                kind == CHATS       ? "{\"prompt\": \"a\", \"completion\": \"(%04d)\"}\n"
                : kind == DOCUMENTS ? "{\"text\": \"This is item (%04d) of all.\"}\n"
                                    : "This is item (%04d) of all.\n",
                i);
    fclose(file);
}

// Counts how often each item is a target, in one epoch of each component and in validation.
typedef struct {
    int trained[MOST], held[MOST];
    const char *notes;
} SplitCounts;

static void count_items(const Batch *batch, int *counts) {
    for (int64_t t = 0; t + DIGITS + 1 < batch->seq_len; t++) {
        const int32_t *at = batch->targets + t;
        int number = at[0] == '(' && at[DIGITS + 1] == ')' ? 0 : -1;
        for (int i = 1; i <= DIGITS && number >= 0; i++)
            number = at[i] >= '0' && at[i] <= '9' ? 10 * number + at[i] - '0' : -1;
        if (number >= 0 && number < MOST)
            counts[number]++;
    }
}

// A window's edge may cut an item of text, so text is read for several epochs.
static const SplitCounts *split_counts_of(const char *settings) {
    SplitCounts *sides = keep(allocate(1, sizeof *sides));
    Data data =
        data_open(dataset_open, text_of("train.seq_len=128 eval.sequences=99999 %s", settings));
    for (size_t p = 0; p < data.dataset.component_count; p++) {
        const BlendComponent *component = &data.dataset.components[p];
        for (int64_t i = 0; i < component->epoch * (component->corpus.chat ? 1 : 8); i++) {
            component_fetch_training(component, i, &data.batch);
            count_items(&data.batch, sides->trained);
        }
    }
    for (int64_t i = 0; i < data.dataset.validation_sequences; i++)
        count_items(data_fetch(&data, dataset_validation, i), sides->held);
    for (int i = 0; i < MOST; i++)
        CHECK(!sides->trained[i] || !sides->held[i], "%d is on both sides with %s", i, settings);
    sides->notes = data.notes;
    data_close(&data);
    return sides;
}

// Returns how many of the items in that range occur.
static int among(const int *counts, int first, int count) {
    int found = 0;
    for (int i = first; i < first + count; i++)
        found += counts[i] > 0;
    return found;
}

static void enter_folder_for(Kind kind) {
    const char *name = text_of("%s%d", kind ? "../" : "", kind);
    assert_ok(folder_create(name, &error));
    assert_int_equal(chdir(name), 0);
}

static void held_out_data_comes_from_all_through_every_input(void **state) {
    for (Kind kind = 0; kind < KINDS; kind++) {
        enter_folder_for(kind);
        append_items("first", kind, 3001, 1);
        append_items("large", kind, 0, 2600);
        append_items("small", kind, 2600, 400);
        append_items("last", kind, 3000, 1);
        const SplitCounts *sides = split_counts_of("data.path=first,large,small,last");
        for (int first = 0; first < 3000; first += 200) {
            assert_in_range(among(sides->held, first, 200), 3, 16);
            assert_in_range(among(sides->trained, first, 200), 180, 197);
        }
        assert_int_equal(among(sides->trained, 3000, 2), 2);
        assert_memory_equal(split_counts_of("data.path=first,large,small,last train.seed=9")->held,
                            sides->held, sizeof sides->held);
        run_moxie(0, "data data.path=first,large,small,last train.threads=1 --out set");
        assert_int_equal(order_of("train.seq_len=128 data.path=set"),
                         order_of("train.seq_len=128 data.path=first,large,small,last"));
    }
    assert_int_equal(chdir(".."), 0);
}

static void every_one_of_many_tiny_inputs_is_trained_on(void **state) {
    for (Kind kind = 0; kind < KINDS; kind++) {
        assert_ok(folder_create(text_of("%d", kind), &error));
        for (int i = 0; i < 100; i++)
            append_items(text_of("%d/%d", kind, i), kind, 4 * i, i % 2 || kind ? 4 : 1);
        const SplitCounts *sides =
            split_counts_of(text_of("data.path=%d data.validation=0.3", kind));
        assert_true(among(sides->held, 0, 400) > 40);
        for (int i = 0; i < 100; i++)
            assert_true(among(sides->trained, 4 * i, 4) > 0);
    }
    append_items("long", TEXT, 1000, 100);
    assert_true(split_counts_of("data.path=long,2/7 data.weights=1,1")->trained[28]);
}

// split_counts_of() checks that no item is in both splits.
static void identical_documents_stay_in_one_split(void **state) {
    for (Kind kind = 0; kind < TEXT; kind++) {
        enter_folder_for(kind);
        for (int copy = 0; copy < 3; copy++)
            append_items("thrice", kind, 0, 600);
        append_items("some", kind, 300, 600);
        assert_in_range(among(split_counts_of("data.path=thrice")->held, 0, 600), 15, 40);
        assert_in_range(among(split_counts_of("data.path=thrice,some")->held, 0, 900), 20, 60);
        assert_in_range(
            among(split_counts_of("data.path=thrice,some data.weights=1,1")->held, 0, 900), 20, 60);
        for (int copy = 0; copy < 200; copy++)
            append_items("alike", kind, 0, 1);
        assert_contains(split_counts_of("data.path=alike")->notes,
                        "alike is held out, as there is too little");
    }
    // Only pieces of these documents are held out, and always from both duplicates.
    append_items("book", TEXT, 0, 1000);
    char *book = read_file("book", NULL);
    for (char *at = book; (at = strchr(at, '\n'));)
        *at = ' ';
    write_text("books", text_of("{\"text\": \"%s\"}\n{\"text\": \"%s\"}\n", book, book));
    assert_in_range(among(split_counts_of("data.path=books")->held, 0, 1000), 25, 70);
    assert_int_equal(chdir(".."), 0);
}

static void a_file_is_read_once_under_any_name(void **state) {
    assert_ok(folder_create("all", &error));
    append_items("all/a.txt", TEXT, 0, 1000); // longer than the compared prefix
    const char *text = read_file("all/a.txt", NULL);
    const uint64_t once = order_of("data.path=all/a.txt");
    write_gzip("all/a.txt.gz", text);
    write_zstd("all/b.zst", text);
    write_text("all/copy", text);
    write_text("all/marked", text_of("\xEF\xBB\xBF%s", text));
    assert_int_equal(symlink("a.txt", "all/soft") | link("all/a.txt", "all/hard"), 0);
    assert_int_equal(order_of("data.path=all,all/a.txt,all/*"), once);
    assert_contains(notes_of("data.path=all"), "skipped 6 duplicate files");
    write_text("longer", text_of("%s.", text));
    assert_int_equal(strlen(documents_of("data.path=all,longer")), 2 * strlen(text) + 3);

    assert_data_refused("data.path=all/a.txt,all/b.zst data.weights=1,1", "name it only once");
    assert_data_refused("data.path=all data.validation_path=all/copy", "name it only once");
}

static void a_dataset_is_refused_beside_what_it_was_made_from(void **state) {
    for (Kind kind = 0; kind < KINDS; kind++) {
        enter_folder_for(kind);
        append_items("a", kind, 0, 200);
        append_items("b", kind, 200, 200);
        append_items("other", kind, 400, 200);
        run_moxie(0, "data data.path=a,b train.threads=1 --out set");
        run_moxie(0, "data data.path=a train.threads=1 --out start");
        static const char *const TWICE[] = {"data.path=a,set", "data.path=set,b data.weights=1,1",
                                            "data.path=set,start",
                                            "data.path=set data.validation_path=b"};
        for (size_t i = 0; i < COUNT_OF(TWICE); i++)
            assert_data_refused(TWICE[i], "would be read twice");
        assert_true(among(split_counts_of("data.path=set,other")->trained, 0, 600) > 540);
    }
    assert_int_equal(chdir(".."), 0);
}

static void validation_files_take_the_place_of_a_share(void **state) {
    append_items("chats", CHATS, 0, 100);
    append_items("documents", DOCUMENTS, 100, 100);
    append_items("held-chats", CHATS, 90, 10);
    append_items("held-chats", CHATS, 200, 10);
    append_items("held-documents", DOCUMENTS, 197, 3);
    const SplitCounts *sides =
        split_counts_of("data.path=chats data.validation_path=held-chats data.validation=0.5");
    assert_int_equal(among(sides->trained, 0, MOST), 90);
    assert_int_equal(among(sides->held, 0, MOST), 20);
    assert_contains(sides->notes, "data.validation has no effect");
    assert_contains(sides->notes, "left out 10 conversations found in the held-out files too");

    sides = split_counts_of("data.path=chats,documents data.weights=1,1 "
                            "data.validation_path=held-chats,held-documents");
    assert_int_equal(among(sides->trained, 0, MOST), 187);
    assert_int_equal(among(sides->held, 0, MOST), 23);
    assert_lacks(sides->notes, "no effect");

    json_t *report = data_report("data.path=chats data.validation_path=held-chats");
    json_int_t of_part, of_files;
    assert_int_equal(json_unpack(report, "{s:[{s:{s:I}}], s:[{s:I}]}", "parts", "held_out",
                                 "conversations", &of_part, "validation", "documents", &of_files),
                     0);
    assert_true(of_part == 20 && of_files == 20);
    json_decref(report);

    append_items("more", CHATS, 0, 101);
    assert_data_refused("data.path=chats data.validation_path=more train.seq_len=128",
                        "none is left to train on");
    assert_data_refused("data.path=chats data.validation_path=absent", "data.validation_path: ");
}

static void write_splits(const char *folder, const char *const *names) {
    for (int split = 0; split < 3; split++) {
        const char *path = text_of("%s/%s", folder, names[split]);
        assert_ok(folder_create(keep(path_beside(path, ".")), &error));
        append_items(path, CHATS, 100 * split, 40);
    }
}

static void a_folders_splits_go_by_their_names(void **state) {
    static const char *const NAMES[][3] = {
        {"train.jsonl", "validation.jsonl", "test.jsonl"},
        {"data/train-00000-of-00001.jsonl", "data/dev-00000-of-00001.jsonl",
         "data/test-00000-of-00001.jsonl"},
        {"my_Training1.json", "my.val.json", "my eval.json"},
        {"train/test.jsonl", "valid_2/a.jsonl", "more/testing/train.jsonl"},
        {"train.zstd", "valid.zstd", "test.zstd"},
        {"contest.jsonl", "val.jsonl", "evaluation.jsonl"}};
    static const char *const OTHERS[] = {"README.md", "LICENSE", "licence.txt",
                                         "dataset_info.json"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        const char *folder = text_of("test-%zu", i); // the top folder's name does not count
        write_splits(folder, NAMES[i]);
        for (size_t other = 0; other < COUNT_OF(OTHERS); other++)
            write_text(text_of("%s/%s", folder, OTHERS[other]), "About the data");
        const SplitCounts *sides = split_counts_of(text_of("data.path=%s", folder));
        assert_true(among(sides->trained, 0, 40) == 40 && among(sides->trained, 0, MOST) == 40);
        assert_true(among(sides->held, 100, 40) == 40 && among(sides->held, 0, MOST) == 40);
        assert_contains(sides->notes, "a test split is kept for `moxie eval`");
    }
    const uint64_t order = order_of("train.seq_len=128 data.path=test-0");
    write_text("test-0/load.py", "import datasets");
    assert_int_equal(order_of("train.seq_len=128 data.path=test-0"), order);
    assert_int_equal(order_of("train.seq_len=128 data.path=test-0/*.jsonl"), order);
    assert_int_equal(order_of("train.seq_len=128 data.path=test-0 data.validation_path=test-0"),
                     order);
    assert_contains(run_moxie(0, "data data.path=test-0 --out set"), "do not go into the dataset");
    assert_int_equal(order_of("train.seq_len=128 data.path=set data.validation_path=test-0"),
                     order);

    const SplitCounts *sides =
        split_counts_of("data.path=test-0 data.validation_path=test-0/test.jsonl");
    assert_true(among(sides->trained, 0, MOST) == 40 && among(sides->held, 200, 40) == 40);
    assert_int_equal(among(split_counts_of("data.path=test-0/test.jsonl")->trained, 200, 40), 38);
    append_items("mine.jsonl", CHATS, 300, 40);
    sides = split_counts_of("data.path=test-0,mine.jsonl data.weights=1,1");
    assert_true(among(sides->held, 100, 40) == 40 && among(sides->held, 300, 40) == 2);

    append_items("test-0/all.jsonl", CHATS, 0, 300);
    assert_data_refused("data.path=test-0", "all.jsonl belongs to no split");
    assert_data_refused("data.path=test-3/more", "has only validation and test files");
}

static void source_code_has_no_splits(void **state) {
    assert_ok(folder_create("code/test", &error) && folder_create("code/train", &error));
    write_text("code/test/a.c", "a");
    write_text("code/test_b.py", "b");
    write_text("code/train/c.c", "c");
    assert_string_equal(documents_of("data.path=code"), "a|b|c|");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(held_out_data_comes_from_all_through_every_input),
        TEST(every_one_of_many_tiny_inputs_is_trained_on),
        TEST(identical_documents_stay_in_one_split),
        TEST(a_file_is_read_once_under_any_name),
        TEST(a_dataset_is_refused_beside_what_it_was_made_from),
        TEST(validation_files_take_the_place_of_a_share),
        TEST(a_folders_splits_go_by_their_names),
        TEST(source_code_has_no_splits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
