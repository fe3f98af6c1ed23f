// Runs that diverge, overfit or lose their checkpoints.
#include <signal.h>
#include <unistd.h>

#include "run/checkpoint/store.h"
#include "run/train/divergence.h"
#include "support/process.h"

#define TRAIN                                                                       \
    "train " SMALL_MODEL "data.path=text.txt train.threads=1 train.global_batch=2 " \
    "eval.sequences=4 out=run "

static bool is_saved(int64_t step) {
    return folder_has(keep(store_step_folder("run/checkpoints", step)), "manifest.json");
}

static int64_t best_step(void) {
    const Series losses = read_metric("run", "val_loss");
    int64_t best = -1;
    for (int64_t i = 0; i < losses.count; i++)
        best = isfinite(losses.values[i]) && (best < 0 || losses.values[i] < losses.values[best])
                   ? i
                   : best;
    return best + 1;
}

// Training and validation each repeat a different character, so the validation loss keeps rising.
static void the_best_checkpoint_is_kept_across_resumes(void **state) {
    write_text("text.txt", text_of("%0900d", 0));
    write_text("other.txt", text_of("%900s", ""));
    run_moxie(0, TRAIN "data.validation_path=other.txt optimizer.lr=0.01 train.steps=40 "
                       "train.stop_after=20 eval.every=3 checkpoint.every=10 checkpoint.keep=1");
    const char *output = run_moxie(0, "train out=run");
    assert_true(best_step() < 20 && is_saved(best_step()) && is_saved(40));
    assert_int_equal(count_files("run/checkpoints"), 2);
    assert_contains(output, text_of("--step %lld", (long long)best_step()));
}

static void a_run_that_diverges_stops_and_keeps_its_good_checkpoints(void **state) {
    write_corpus("text.txt");
    const char *output =
        run_moxie(1, TRAIN "train.steps=800 optimizer.warmup=799 optimizer.name=muon "
                           "optimizer.lr=20 checkpoint.every=5 eval.every=5 train.max_diverged=30");
    assert_contains(output, "has diverged");
    const int64_t good = strtoll(strstr(output, "last good step was ") + 19, NULL, 10),
                  steps = read_metric("run", "loss").count;
    assert_true(good > 0 && good < steps && steps < 800 && is_saved(best_step()));
    for (int64_t step = good + 1; step <= steps; step++)
        assert_false(is_saved(step));
}

static void a_last_update_that_breaks_the_weights_fails_the_run(void **state) {
    write_corpus("text.txt");
    for (int sequences = 0; sequences < 2; sequences++) {
        assert_contains(
            run_moxie(1, TRAIN "train.steps=1 optimizer.lr=1e30 eval.sequences=%d", sequences),
            "has diverged");
        assert_false(is_saved(1));
    }
}

static void noise_and_a_passing_spike_are_no_divergence(void **state) {
    uint64_t counter = 0;
    Divergence noisy = {0}, spiking = {0};
    divergence_add(&noisy, 0.01); // a first batch that happens to be easy
    for (int step = 0; step < 100000; step++) {
        divergence_add(&noisy, (double)draw(&counter, 0, 300) / 100);
        divergence_add(&spiking, step % 1000 == 999 ? 12 : 2);
        assert_false(divergence_has_lasted(&noisy, 20) || divergence_has_lasted(&spiking, 2));
    }
    divergence_add(&spiking, 2);
    for (int step = 0; step < 30; step++) // the loss rises to that of a unigram model
        divergence_add(&spiking, 7);
    assert_true(divergence_has_lasted(&spiking, 30));
    assert_false(divergence_in_val_loss(&spiking, 15, 256)); // as overfitting may give
    assert_true(divergence_in_val_loss(&spiking, 100, 256));
}

static void checkpoints_that_cannot_be_found_are_refused(void **state) {
    write_corpus("text.txt");
    run_moxie(0, TRAIN "train.steps=9 train.stop_after=4 checkpoint.every=2");
    const char *metrics = read_file("run/metrics.jsonl", NULL);
    assert_int_equal(rename("run/checkpoints", "away"), 0);
    assert_contains(run_moxie(2, TRAIN), "it had saved step 4");
    assert_int_equal(symlink("unmounted", "run/checkpoints"), 0);
    assert_contains(run_moxie(2, TRAIN), "it had saved step 4");
    assert_int_equal(unlink("run/checkpoints") || rename("away", "run/checkpoints"), 0);
    assert_int_equal(unlink("run/checkpoints/step-000000000004/manifest.json"), 0);
    assert_int_equal(rename("run/checkpoints/step-000000000002/manifest.json", "manifest"), 0);
    assert_contains(run_moxie(2, TRAIN), "it had saved step 4");
    assert_string_equal(read_file("run/metrics.jsonl", NULL), metrics);

    assert_int_equal(rename("manifest", "run/checkpoints/step-000000000002/manifest.json"), 0);
    assert_contains(run_moxie(0, TRAIN), "checkpoint of step 2");
    assert_true(path_exists("run/checkpoints/step-000000000004.damaged/rank-00000.safetensors"));
}

static void a_hang_up_saves_unless_it_is_ignored(void **state) {
    write_corpus("text.txt");
    int64_t steps = 0;
    for (int ignores = 0; ignores < 2; ignores++) {
        const Process process =
            start_command(text_of("env --%s-signal=HUP %s " TRAIN "train.steps=1e6",
                                  ignores ? "ignore" : "default", moxie_program()));
        wait_for_steps("run", steps + 3);
        kill(process.id, SIGHUP);
        if (ignores) {
            wait_for_steps("run", read_metric("run", "loss").count + 3);
            kill(process.id, SIGTERM);
        }
        assert_int_equal(finish(process).status, 128 + (ignores ? SIGTERM : SIGHUP));
        steps = read_metric("run", "loss").count;
        assert_true(is_saved(steps));
    }
}

static void easy_first_batches_are_no_divergence_and_lucky_steps_hide_none(void **state) {
    Divergence blend = {0}, unstable = {0};
    for (int step = 0; step < 1000; step++) {
        divergence_add(&blend, step < 4 || step % 3 == 0 ? 0.1 : 6);
        assert_false(divergence_has_lasted(&blend, 20));
        divergence_add(&unstable, step < 100 || step % 10 == 0 ? 3 : 9);
    }
    assert_true(divergence_has_lasted(&unstable, 850));
}

static void a_former_best_is_pruned_unless_it_was_periodic(void **state) {
    write_corpus("text.txt");
    run_moxie(0, TRAIN "train.steps=20 checkpoint.every=10 checkpoint.keep=0 eval.every=1");
    assert_true(is_saved(10) && is_saved(20) && is_saved(best_step()));
    assert_int_equal(count_files("run/checkpoints"), best_step() % 10 ? 3 : 2);
}

// The same search serves a run whose checkpoints do not record the best step.
static void the_metrics_tell_the_best_if_it_was_removed(void **state) {
    write_text("text.txt", text_of("%0900d", 0));
    write_text("other.txt", text_of("%900s", ""));
    run_moxie(0, TRAIN "data.validation_path=other.txt optimizer.lr=0.01 train.steps=40 "
                       "train.stop_after=30 eval.every=10 checkpoint.every=10 checkpoint.keep=0");
    assert_int_equal(best_step(), 10);
    assert_contains(run_moxie(0, "export run model"), "--step 10");
    tree_remove("run/checkpoints", "step-000000000010");
    assert_contains(run_moxie(0, "train out=run checkpoint.keep=1"), "--step 20");
    assert_true(is_saved(20) && !is_saved(30));
}

static void files_of_another_run_or_of_the_user_are_not_replaced(void **state) {
    write_corpus("text.txt");
    write_corpus("more.txt");
    run_moxie(0, TRAIN "train.steps=3 checkpoint.every=0");
    assert_contains(run_moxie(2, TRAIN "train.steps=3 data.path=more.txt"), "holds the metrics");
    assert_contains(run_moxie(2, TRAIN "train.steps=2"), "holds the metrics");
    run_moxie(0, TRAIN "train.steps=3 checkpoint.every=0");
    write_text("ranks.json", "mine");
    assert_contains(run_moxie(2, TRAIN "out=."), "choose another `out`");
}

static void losses_on_different_samples_are_not_compared(void **state) {
    write_text("text.txt", text_of("%0900d", 0));
    write_text("other.txt", text_of("%900s", ""));
    run_moxie(0, TRAIN "data.validation_path=other.txt optimizer.lr=0.01 train.steps=40 "
                       "train.stop_after=20 eval.every=10");
    assert_contains(run_moxie(0, "train out=run eval.sequences=9"), "--step 30");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_best_checkpoint_is_kept_across_resumes),
        TEST(a_run_that_diverges_stops_and_keeps_its_good_checkpoints),
        TEST(a_last_update_that_breaks_the_weights_fails_the_run),
        TEST(noise_and_a_passing_spike_are_no_divergence),
        TEST(checkpoints_that_cannot_be_found_are_refused),
        TEST(a_hang_up_saves_unless_it_is_ignored),
        TEST(easy_first_batches_are_no_divergence_and_lucky_steps_hide_none),
        TEST(a_former_best_is_pruned_unless_it_was_periodic),
        TEST(the_metrics_tell_the_best_if_it_was_removed),
        TEST(files_of_another_run_or_of_the_user_are_not_replaced),
        TEST(losses_on_different_samples_are_not_compared),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
