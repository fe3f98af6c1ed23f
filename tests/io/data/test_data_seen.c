// Tests that a run never validates on data that its initial weights were trained on.
#include <sys/stat.h>

#include "support/datasets.h"
#include "support/process.h"

#define USUAL "train.threads=1 data.cache=.cache train.seq_len=128 "
#define FIRST "train " SMALL_MODEL USUAL "train.steps=1 out=first "
#define NEXT "train " USUAL "train.steps=1 "

// Appends the distinct items [first, end).
static void append_items(const char *path, const char *kind, int first, int end) {
    FILE *file = fopen(path, "a");
    for (int i = first; i < end; i++) {
        const int noise = i * 7919 % 10007;
        if (strcmp(kind, "chat") == 0)
            fprintf(file, "{\"prompt\": \"%d\", \"completion\": \"%d\"}\n", i, noise);
        else if (strcmp(kind, "documents") == 0)
            fprintf(file, "{\"text\": \"%d is %d\"}\n", i, noise);
        else
            fprintf(file, "%d is %d. ", i, noise);
    }
    fclose(file);
}

static const char *const KINDS[] = {"chat", "documents", "text"};

// Returns the position of the first held-out item, and the size of the validation split.
static Range held_out_of(const char *settings) {
    Data data = data_open(dataset_open, text_of(USUAL "%s", settings));
    const Ranges *held = &data.dataset.components->validation;
    const Range result = {held->count ? held->items->numbers.first : -1, held->total};
    data_close(&data);
    return result;
}

static void what_was_learned_whole_is_not_held_out_by_any_other_path(void **state) {
    for (size_t i = 0; i < COUNT_OF(KINDS); i++) {
        tree_remove(".", "first");
        tree_remove(".", "set");
        assert_ok(folder_create("set", &error));
        append_items("set/train", KINDS[i], 0, 2000);
        append_items("set/validation", KINDS[i], 2000, 2100);
        run_moxie(0, FIRST "data.path=set");
        run_moxie(0, "data " USUAL "data.path=set --out prepared%zu", i);
        assert_true(held_out_of("data.path=set/train").count > 0);
        assert_int_equal(held_out_of("model.weights=first data.path=set/train").count, 0);
        assert_int_equal(held_out_of(text_of("model.weights=first data.path=prepared%zu", i)).count,
                         0);
    }
    assert_contains(run_moxie(0, NEXT "model.weights=first data.path=set/train out=second"),
                    "model.weights was trained on it");
}

static void only_new_data_joins_what_is_held_out(void **state) {
    for (size_t i = 0; i < COUNT_OF(KINDS); i++) {
        tree_remove(".", "first");
        const char *path = KINDS[i], *next = text_of("model.weights=first data.path=%s", path);
        append_items(path, KINDS[i], 0, 2000);
        run_moxie(0, FIRST "data.path=%s", path);
        Data old = data_open(dataset_open, text_of(USUAL "data.path=%s", path));
        const BlendComponent *before = old.dataset.components;
        assert_int_equal(held_out_of(next).count, before->validation.total);

        append_items(path, KINDS[i], 2000, 3500);
        Data grown = data_open(dataset_open, text_of(USUAL "%s data.validation=0.2", next));
        const Ranges *held = &grown.dataset.components->validation;
        const Ranges none = {0};
        const Range all = {1, (before->corpus.chat ? 2000 : before->corpus.size) - 1};
        Ranges unseen = ranges_remainder(all, &before->training, &none);
        int64_t learned = 0;
        for (size_t r = 0; r < held->count; r++) {
            learned += range_overlap(held->items[r].numbers, all).count;
            for (size_t u = 0; u < unseen.count; u++)
                learned -= range_overlap(held->items[r].numbers, unseen.items[u].numbers).count;
        }
        // A piece that overlaps trained text by a few tokens may pass, as n-grams are sampled.
        assert_true(held->total > before->validation.total / 2);
        assert_in_range(learned, 0, strcmp(path, "text") == 0 ? held->total / 20 : 0);
        ranges_free(&unseen);
        data_close(&grown);
        data_close(&old);
    }
}

static void what_was_learned_is_remembered_through_later_runs_and_their_removal(void **state) {
    append_items("old.jsonl", "chat", 0, 200);
    append_items("new.jsonl", "chat", 200, 400);
    run_moxie(0, FIRST "data.path=old.jsonl data.validation=0");
    run_moxie(0, NEXT "model.weights=first data.path=new.jsonl out=second");
    const char *both = "model.weights=second data.path=old.jsonl,new.jsonl";
    assert_true(held_out_of(both).first >= 200);
    run_moxie(0, NEXT "%s out=third", both);
    tree_remove(".", "first");
    assert_contains(run_moxie(0, NEXT "%s out=third train.steps=2", both), "resuming");
    tree_remove(".", "second");
    assert_contains(run_moxie(0, "eval third"), "held-out tokens");
}

static void validation_files_lose_what_was_trained_on(void **state) {
    for (size_t i = 0; i < COUNT_OF(KINDS); i++) {
        tree_remove(".", "first");
        tree_remove(".", "set");
        assert_ok(folder_create("set", &error));
        append_items(KINDS[i], KINDS[i], 0, 2000);
        run_moxie(0, FIRST "data.path=%s data.validation=0", KINDS[i]);
        append_items("set/train", KINDS[i], 0, 1500);
        append_items("set/valid", KINDS[i], 1500, 2000);
        Data data = data_open(dataset_open, USUAL "model.weights=first data.path=set");
        assert_int_equal(data.dataset.validation_sequences, 0);
        assert_int_equal(dataset_counts(&data.dataset).held_out_tokens, 0);
        data_close(&data);
        append_items("set/valid", KINDS[i], 2000, 2500);
        data = data_open(dataset_open, USUAL "model.weights=first data.path=set");
        const BlendComponent *files = &data.dataset.components[1];
        const int64_t all = files->validation.total + files->unused.total;
        assert_in_range(files->validation.total, all * 4 / 10, all * 6 / 10);
        assert_contains(data.notes, "out of validation");
        data_close(&data);
    }
    run_moxie(0, NEXT "model.weights=first data.path=set out=second");
    const char *held_out = strstr(run_moxie(0, "eval second"), "loss");
    assert_contains(run_moxie(0, "eval second/recipe.yaml"), held_out);
    assert_contains(run_moxie(0, "eval model.weights=first data.path=set out=second"), held_out);
    assert_lacks(run_moxie(0, "eval second data.path=set data.cache=.cache"), "held-out tokens");
    assert_contains(run_moxie(2, "eval model.weights=first data.path=set out=secnod"),
                    "no trained model");
}

static void a_run_is_as_private_as_its_weights(void **state) {
    append_items("text", "text", 0, 200);
    umask(022);
    run_moxie(0, FIRST "data.path=text");
    run_moxie(0, "export first model");
    run_moxie(0, NEXT "model.weights=model data.path=text out=open");
    assert_int_equal(chmod("model", 0700), 0);
    run_moxie(0, NEXT "model.weights=model data.path=text out=closed");
    struct stat open, closed;
    assert_true(stat("open", &open) == 0 && stat("closed", &closed) == 0);
    assert_int_equal(open.st_mode & 0777, 0755);
    assert_int_equal(closed.st_mode & 0777, 0700);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(what_was_learned_whole_is_not_held_out_by_any_other_path),
        TEST(only_new_data_joins_what_is_held_out),
        TEST(what_was_learned_is_remembered_through_later_runs_and_their_removal),
        TEST(validation_files_lose_what_was_trained_on),
        TEST(a_run_is_as_private_as_its_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
