// The order of the data, and the held-out split.
#include "base/random.h"
#include "data/dataset.h"
#include "support/rig.h"

enum { SIZE = 250, SEQ_LEN = 7, TRAIN_TOKENS = 200, WINDOWS = 27 };

// Three files in which each byte's value is its place.
static Dataset open_counting_text(Recipe *recipe, const char *settings) {
    unsigned char bytes[SIZE];
    for (int i = 0; i < SIZE; i++)
        bytes[i] = (unsigned char)i;
    assert_ok(folder_create("folder/inner", &error));
    write_bytes("first", bytes, 100);
    write_bytes("folder/inner/a", bytes + 100, 1);
    write_bytes("folder/z", bytes + 101, SIZE - 101);
    Dataset dataset;
    assert_ok(load_settings(recipe, NULL,
                            text_of("data.path=first,folder data.validation=0.2 train.seq_len=7 %s",
                                    settings),
                            NULL, &error) &&
              dataset_open(&dataset, recipe, NULL, &error));
    return dataset;
}

static int32_t window_start(SequenceSource source, int64_t index) {
    Batch batch = batch_create(1, SEQ_LEN);
    source.fetch(source.context, index, &batch);
    const int32_t start = batch.ids[0];
    for (int i = 0; i < SEQ_LEN; i++) {
        assert_int_equal(batch.ids[i], start + i);
        assert_int_equal(batch.targets[i], start + i + 1);
        assert_int_equal(batch.positions[i], i);
    }
    batch_free(&batch);
    return start;
}

static void an_epoch_visits_each_window_once_and_never_the_held_out_text(void **state) {
    Recipe recipe;
    Dataset dataset = open_counting_text(&recipe, "");
    bool ever_used[TRAIN_TOKENS] = {0};
    for (int64_t epoch = 0; epoch < 60; epoch++) {
        bool used[TRAIN_TOKENS] = {0};
        for (int64_t i = 0; i < WINDOWS; i++) {
            const int32_t start = window_start(dataset_training(&dataset), epoch * WINDOWS + i);
            assert_true(start + SEQ_LEN < TRAIN_TOKENS);
            for (int32_t place = start; place < start + SEQ_LEN; place++) {
                assert_false(used[place]);
                used[place] = ever_used[place] = true;
            }
        }
    }
    assert_null(memchr(ever_used, false, TRAIN_TOKENS - 1));
    assert_int_equal(dataset.validation_sequences, 7);
    for (int i = 0; i < 7; i++)
        assert_int_equal(window_start(dataset_validation(&dataset), i), TRAIN_TOKENS + i * SEQ_LEN);
    dataset_close(&dataset);
    recipe_free(&recipe);
}

static void the_seed_sets_the_order(void **state) {
    int32_t starts[3][WINDOWS];
    for (int run = 0; run < 3; run++) {
        Recipe recipe;
        Dataset dataset = open_counting_text(&recipe, run == 2 ? "train.seed=5" : "");
        int ascents = 0;
        for (int i = 0; i < WINDOWS; i++) {
            starts[run][i] = window_start(dataset_training(&dataset), i);
            ascents += i > 0 && starts[run][i] > starts[run][i - 1];
        }
        assert_in_range(ascents, 7, 19);
        dataset_close(&dataset);
        recipe_free(&recipe);
    }
    assert_memory_equal(starts[0], starts[1], sizeof starts[0]);
    assert_memory_not_equal(starts[0], starts[2], sizeof starts[0]);
}

static void the_normal_draws_follow_the_c_librarys_functions(void **state) {
    enum { MOST = (1 << 24) - 1 };
    uint64_t counter = 0;
    for (int i = 0; i < 10000; i++) {
        const int32_t radial = i < 4 ? i / 2 * MOST : (int32_t)draw(&counter, 0, MOST),
                      turn = i < 4 ? i % 2 * MOST : (int32_t)draw(&counter, 0, MOST);
        assert_near(box_muller(radial, turn),
                    sqrt(-2 * log((radial + 1) * 0x1p-24)) * cos(2 * M_PI * turn * 0x1p-24), 2e-6);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_normal_draws_follow_the_c_librarys_functions),
        TEST(an_epoch_visits_each_window_once_and_never_the_held_out_text),
        TEST(the_seed_sets_the_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
