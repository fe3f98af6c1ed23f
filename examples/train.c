// Plans a recipe and trains it with libmoxie. The same command again resumes the run.
//
//   cc train.c $(pkg-config --cflags --libs moxie) -o train
//   ./train tiny data.mock=true train.steps=20 out=runs/example
#include <moxie.h>
#include <stdio.h>

static void print_note(void *context, const char *message) {
    fprintf(stderr, "note: %s\n", message);
}

static bool print_plan(const MoxieRecipe *recipe, MoxieError *error) {
    MoxiePlan *plan = moxie_plan_create(recipe, error);
    if (!plan)
        return false;
    printf("%.0f parameters need %.0f MiB\n", moxie_plan_get(plan, "parameters"),
           moxie_plan_get(plan, "peak_bytes") / (1 << 20));
    moxie_plan_free(plan);
    return true;
}

static bool train(const MoxieRecipe *recipe, MoxieError *error) {
    MoxieRun *run = moxie_run_open(recipe, error);
    bool ok = run;
    while (ok && moxie_run_steps_left(run) && (ok = moxie_run_step(run, error)))
        printf("step %.0f: loss %.4f\n", moxie_run_metric(run, "step"),
               moxie_run_metric(run, "loss"));
    return moxie_run_close(run, error) && ok; // closing saves a checkpoint
}

int main(int count, char **arguments) {
    if (count < 2) {
        fprintf(stderr, "usage: %s RECIPE [key=value ...]\n", arguments[0]);
        return 2;
    }
    MoxieError error;
    const char *const *settings = (const char *const *)arguments + 2;
    MoxieRecipe *recipe = moxie_recipe_load(arguments[1], settings, print_note, NULL, &error);
    const bool ok = recipe && print_plan(recipe, &error) && train(recipe, &error);
    moxie_recipe_free(recipe);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return ok ? 0 : error.status;
}
