// libmoxie, through its public header and the shared library alone.
#include <locale.h>
#include <moxie.h>

#include "support/process.h"

#define RUN SMALL_MODEL "data.mock=true train.steps=4 train.global_batch=2 train.threads=1 "

static void gather(void *context, const char *message) {
    *(const char **)context = text_of("%s%s\n", *(const char **)context, message);
}

static MoxieRun *open_run(const char *settings) {
    MoxieError error;
    MoxieRecipe *recipe = moxie_recipe_load(
        "tiny", (const char *const *)split_words(settings).items, NULL, NULL, &error);
    MoxieRun *run = recipe ? moxie_run_open(recipe, &error) : NULL;
    CHECK(run, "%s", error.message);
    moxie_recipe_free(recipe);
    return run;
}

static void a_run_is_that_of_the_program_which_can_resume_it(void **state) {
    run_moxie(0, "train tiny " RUN "out=whole");
    const Series losses = read_metric("whole", "loss");
    MoxieRun *run = open_run(RUN "out=run");
    assert_null(moxie_run_metrics_json(run));
    for (int step = 0; step < 2; step++) {
        assert_int_equal(moxie_run_steps_left(run), 4 - step);
        assert_true(moxie_run_step(run, NULL));
        assert_true(moxie_run_metric(run, "loss") == losses.values[step]);
        assert_true(isnan(moxie_run_metric(run, "absent")));
        assert_true(step || moxie_run_save(run, NULL));
        assert_true(path_exists("run/checkpoints/step-000000000001/manifest.json"));
    }
    assert_contains(read_file("run/metrics.jsonl", NULL),
                    text_of("\n%s\n", moxie_run_metrics_json(run)));
    assert_true(moxie_run_close(run, NULL));
    assert_contains(run_moxie(0, "train tiny " RUN "out=run train.stop_after=3"),
                    "checkpoint of step 2");

    MoxieError error;
    run = open_run(RUN "out=run");
    assert_true(moxie_run_step(run, &error));
    assert_false(moxie_run_step(run, &error));
    assert_contains(error.message, "no steps left");
    assert_true(moxie_run_close(run, &error));
    assert_same_metric("run", "whole", "loss");
}

static void a_plan_is_that_of_the_program(void **state) {
    const char *notes = "";
    MoxieRecipe *recipe =
        moxie_recipe_load("tiny", (const char *[]){"cluster.hardware=h100", "lora.alpha=2", NULL},
                          gather, &notes, NULL);
    assert_contains(notes, "lora.alpha has no effect");
    assert_string_equal(moxie_recipe_get(recipe, "precision"), "bf16");
    assert_null(moxie_recipe_get(recipe, "precisoin"));
    MoxiePlan *plan = moxie_plan_create(recipe, NULL);
    moxie_recipe_free(recipe);
    assert_contains(run_moxie(0, "plan tiny --hardware h100 --json"), moxie_plan_json(plan));
    assert_true(moxie_plan_get(plan, "fits") == 1 && moxie_plan_get(plan, "devices") == 1);
    assert_true(isnan(moxie_plan_get(plan, "hardware")));
    moxie_plan_free(plan);
    assert_contains(run_moxie(0, "--version"), moxie_version());
}

static void failures_come_back_as_errors(void **state) {
    MoxieError error;
    assert_null(
        moxie_recipe_load("tiny", (const char *[]){"train.stpes=1", NULL}, NULL, NULL, &error));
    assert_int_equal(error.status, 2);
    assert_contains(error.message, "did you mean train.steps");
    MoxieRecipe *recipe = moxie_recipe_load(NULL, NULL, NULL, NULL, NULL);
    assert_null(moxie_run_open(recipe, &error));
    assert_contains(error.message, "nothing to train on");
    moxie_recipe_free(recipe);

    MoxieRun *run = open_run(RUN "checkpoint.every=0 optimizer.lr=1e30 train.max_skipped=1");
    assert_false(moxie_run_save(run, &error));
    assert_contains(error.message, "checkpoint.every=0");
    while (moxie_run_step(run, &error))
        assert_true(moxie_run_steps_left(run) > 0);
    assert_int_equal(error.status, 1);
    assert_false(moxie_run_step(run, &error));
    assert_contains(error.message, "close the run");
    assert_true(moxie_run_close(run, &error));
}

static void numbers_keep_their_point_in_the_callers_locale(void **state) {
    write_text(
        "commas",
        "LC_NUMERIC\ndecimal_point \",\"\nthousands_sep \"\"\ngrouping -1\nEND LC_NUMERIC\n");
    write_text("map", "CHARMAP\n<U002C> \\x2c\nEND CHARMAP\n");
    finish(start_command(
        "localedef -c -f ./map -i ./commas ./xx")); // it warns of all that is left out
    assert_int_equal(setenv("LOCPATH", keep(path_absolute(".")), true), 0);
    assert_non_null(setlocale(LC_NUMERIC, "xx"));
    MoxieRun *run = open_run(RUN "optimizer.lr=0.5e-2 out=run checkpoint.every=1");
    assert_true(moxie_run_step(run, NULL) && moxie_run_step(run, NULL) &&
                moxie_run_close(run, NULL));
    assert_string_equal(text_of("%g", 0.5), "0,5");
    setlocale(LC_NUMERIC, "C");
    assert_contains(run_moxie(0, "train tiny " RUN "optimizer.lr=0.005 out=run"),
                    "checkpoint of step 2");
    assert_true(read_metric("run", "loss").values[0] > 5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_run_is_that_of_the_program_which_can_resume_it),
        TEST(a_plan_is_that_of_the_program),
        TEST(failures_come_back_as_errors),
        TEST(numbers_keep_their_point_in_the_callers_locale),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
