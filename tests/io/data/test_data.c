// Tests the order of text samples, the validation split, and blends.
#include "base/random.h"
#include "support/datasets.h"
#include "support/rig.h"

#define BINARY "data.format=text "

enum { SIZE = 250, SEQ_LEN = 7, TRAIN_TOKENS = 200, WINDOWS = 27 };

// Writes three files in which each byte's value is its position.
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
                            text_of("data.path=first,folder data.validation=0.2 train.seq_len=7 "
                                    "data.version=1 %s",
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

static void version_1_reads_each_window_once_and_holds_out_the_end(void **state) {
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

static void write_run_of_bytes(const char *path, int first, int count) {
    unsigned char bytes[256];
    for (int i = 0; i < count; i++)
        bytes[i] = (unsigned char)(first + i);
    write_bytes(path, bytes, (size_t)count);
}

static void the_seed_sets_the_order(void **state) {
    write_run_of_bytes("text", 0, SIZE);
    int32_t starts[3][WINDOWS];
    for (int run = 0; run < 3; run++) {
        Data data = data_open(dataset_open, text_of(BINARY "data.path=text train.seq_len=7 %s",
                                                    run == 2 ? "train.seed=5" : ""));
        int ascents = 0;
        for (int i = 0; i < WINDOWS; i++) {
            starts[run][i] = data_fetch(&data, dataset_training, i)->ids[0];
            ascents += i > 0 && starts[run][i] > starts[run][i - 1];
        }
        assert_in_range(ascents, 7, 19);
        data_close(&data);
    }
    assert_memory_equal(starts[0], starts[1], sizeof starts[0]);
    assert_memory_not_equal(starts[0], starts[2], sizeof starts[0]);
}

// Each byte's value is its position.
static void each_token_is_a_target_of_every_epoch_or_else_of_validation(void **state) {
    write_run_of_bytes("a", 0, 100);
    write_run_of_bytes("b", 100, SIZE - 101);
    write_run_of_bytes("c", SIZE - 1, 1);
    for (int seq_len = 1; seq_len < 100; seq_len += seq_len / 2 + 1) {
        Data data = data_open(dataset_open, text_of(BINARY "data.path=a,b,c data.validation=0.2 "
                                                           "train.seq_len=%d eval.sequences=999",
                                                    seq_len));
        const int64_t epoch = dataset_epoch(&data.dataset),
                      held = data.dataset.validation_sequences;
        for (int64_t pass = 0; pass < 5; pass++) {
            int seen[2][SIZE] = {0}, repeats = 0;
            for (int64_t i = 0; i < epoch + held; i++) {
                const Batch *b = i < epoch ? data_fetch(&data, dataset_training, pass * epoch + i)
                                           : data_fetch(&data, dataset_validation, i - epoch);
                for (int t = 0; t < seq_len && b->positions[t] != PADDING; t++) {
                    assert_int_equal(b->targets[t], b->ids[t] + 1);
                    repeats += seen[i >= epoch][b->targets[t]]++;
                }
            }
            for (int token = 1; token < SIZE; token++)
                assert_true(!seen[0][token] != !seen[1][token]);
            assert_true(held > 0 && seen[0][SIZE - 1] && repeats < seq_len);
        }
        data_close(&data);
    }
}

// Stored runs resume at a sample index, and check the fingerprint.
static void bytes_keep_the_order_and_the_fingerprint_of_the_first_release(void **state) {
    static const int64_t STARTS[][2] = {{0, 109},  {1, 116}, {2, 46},    {26, 60},
                                        {27, 129}, {28, 17}, {1000, 14}, {123456789, 85}};
    write_run_of_bytes("text", 0, SIZE);
    Data data = data_open(
        dataset_open,
        "data.version=1 data.path=text data.validation=0.2 train.seq_len=7 eval.sequences=3");
    assert_int_equal(data.dataset.fingerprint, 0x86a992e830199fa8);
    for (size_t i = 0; i < COUNT_OF(STARTS); i++)
        assert_int_equal(data_fetch(&data, dataset_training, STARTS[i][0])->ids[0], STARTS[i][1]);
    assert_int_equal(data.dataset.validation_sequences, 3);
    for (int i = 0; i < 3; i++)
        assert_int_equal(data_fetch(&data, dataset_validation, i)->ids[0], TRAIN_TOKENS + 14 * i);
    data_close(&data);
}

static void the_whole_data_gives_each_token_once(void **state) {
    write_run_of_bytes("a", 0, 100);
    write_run_of_bytes("b", 100, 50);
    for (int blends = 0; blends < 2; blends++) {
        for (int seq_len = 1; seq_len < 200; seq_len += seq_len < 12 ? 1 : 69) {
            Data data =
                data_open(dataset_open_for_eval,
                          text_of(BINARY "data.path=a,b train.seq_len=%d eval.sequences=1 %s",
                                  seq_len, blends ? "data.weights=1,9" : ""));
            int32_t next = 1;
            for (int64_t i = 0; i < data.dataset.validation_sequences; i++) {
                const Batch *batch = data_fetch(&data, dataset_validation, i);
                for (int t = 0; t < seq_len; t++) {
                    assert_int_equal(batch->targets[t] == NO_TARGET,
                                     batch->positions[t] == PADDING);
                    if (batch->targets[t] == NO_TARGET)
                        continue;
                    next += blends && next == 100; // a component's first token is no target
                    assert_int_equal(batch->ids[t], next - 1);
                    assert_int_equal(batch->targets[t], next++);
                }
            }
            assert_int_equal(next, 150);
            data_close(&data);
        }
    }
}

static void isolated_documents_start_their_positions_anew(void **state) {
    write_text(
        "text.jsonl",
        "{\"text\": \"a\"}\n{\"text\": \"abcdefghijkl\"}\n{\"text\": \"abc\"}\n{\"text\": \"ab\"}");
    Data data = data_open(dataset_open,
                          "data.path=text.jsonl data.isolate_documents=true data.validation=0");
    int restarts = 0;
    for (int64_t i = 0; i < 50; i++) {
        const Batch *batch = data_fetch(&data, dataset_training, i);
        for (int t = 0; t < batch->seq_len; t++) {
            const bool starts = t == 0 || batch->ids[t] == 'a';
            restarts += t > 0 && starts;
            assert_int_equal(batch->positions[t], starts ? 0 : batch->positions[t - 1] + 1);
            assert_int_equal(batch->targets[t] == NO_TARGET, batch->ids[t] == '\n');
        }
    }
    assert_true(restarts > 0);
    data_close(&data);
}

static void a_blend_keeps_to_its_shares_at_every_point(void **state) {
    uint64_t counter = 0;
    for (size_t components = 1; components <= 16; components++) {
        double weights[16];
        int64_t given[16] = {0};
        for (size_t i = 0; i < components; i++)
            weights[i] = (double)draw(&counter, 1, 999) * pow(10, (double)draw(&counter, -4, -2));
        double total = 0;
        for (size_t i = 0; i < components; i++)
            total += weights[i];
        Blend blend = blend_create(&(RealList){weights, components});
        for (int64_t n = 0; n < 2000; n++) {
            int64_t own = n;
            const size_t component = blend_find(&blend, &own);
            assert_int_equal(own, given[component]++);
            for (size_t i = 0; i < components; i++)
                assert_near((double)given[i], weights[i] / total * (double)(n + 1),
                            ceil(log2((double)components)) / 2 + 1e-6);
        }
        blend_free(&blend);
    }
}

static void blend_components_have_their_own_epochs_and_validation(void **state) {
    write_run_of_bytes("a", 0, 200);
    write_run_of_bytes("b", 200, 50);
    Data data =
        data_open(dataset_open, BINARY "data.path=a,b data.weights=[0.25,0.75] "
                                       "data.validation=0.16 train.seq_len=4 eval.sequences=4");
    bool is_trained[SIZE] = {0};
    int from_b = 0;
    for (int64_t i = 0; i < 400; i++) {
        const Batch *batch = data_fetch(&data, dataset_training, i);
        from_b += batch->ids[0] >= 200;
        for (int t = 0; t < 4; t++)
            is_trained[batch->targets[t]] = true;
    }
    assert_int_equal(from_b, 300);
    assert_int_equal(data.dataset.validation_sequences, 3);
    for (int64_t i = 0; i < 3; i++) {
        const Batch *batch = data_fetch(&data, dataset_validation, i);
        assert_int_equal(batch->ids[0] >= 200, i > 0);
        for (int t = 0; t < 4; t++)
            assert_false(is_trained[batch->targets[t]]);
    }
    // An epoch reads the 41 targets of the heavier component once, in 11 samples.
    assert_int_equal(dataset_epoch(&data.dataset), 15);
    data_close(&data);

    assert_int_equal(order_of(BINARY "data.path=a,b data.weights=1,3"),
                     order_of(BINARY "data.path=a,b data.weights=25,75"));
    assert_data_refused("data.path=a,b data.weights=1", "one weight for each of the 2");
    assert_data_refused("data.path=a,b data.weights=1,0", "data.weights: must be at least");
    assert_data_refused("data.path=a,b data.weights=1,half", "not 'half'");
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
        TEST(version_1_reads_each_window_once_and_holds_out_the_end),
        TEST(each_token_is_a_target_of_every_epoch_or_else_of_validation),
        TEST(the_seed_sets_the_order),
        TEST(bytes_keep_the_order_and_the_fingerprint_of_the_first_release),
        TEST(the_whole_data_gives_each_token_once),
        TEST(isolated_documents_start_their_positions_anew),
        TEST(a_blend_keeps_to_its_shares_at_every_point),
        TEST(blend_components_have_their_own_epochs_and_validation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
