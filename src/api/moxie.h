// libmoxie: plan and train models of the GLM-5 and DeepSeek-V3 family from your own program.
//
// A call that can fail returns NULL or false, and fills in `error` unless that is NULL. The library
// prints nothing and catches no signal. One thread at a time may use a handle. A returned string is
// valid until the next call with the same handle.
#ifndef MOXIE_H
#define MOXIE_H

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct MoxieRecipe MoxieRecipe;
typedef struct MoxiePlan MoxiePlan;
typedef struct MoxieRun MoxieRun;

typedef struct {
    int status; // the exit status of `moxie`: 2 for bad input, and 1 for any other failure
    char message[2048];
} MoxieError;

// A callback for warnings and notices, which do not stop the work.
typedef void (*MoxieNote)(void *context, const char *message);

const char *moxie_version(void);

// Loads a recipe, which is the full set of settings for a run. `name` is the path of a YAML file or
// the name of a built-in recipe, as for `moxie train`. `settings` is a NULL-terminated list of
// key=value strings that override the recipe. Any argument may be NULL. Warnings are passed to
// `note` together with `context`, including the warnings of any plan or run created from the
// recipe.
MoxieRecipe *moxie_recipe_load(const char *name, const char *const *settings, MoxieNote note,
                               void *context, MoxieError *error);

// Returns a setting's value as text, after defaults and overrides have been applied. Returns NULL
// if there is no such key.
const char *moxie_recipe_get(MoxieRecipe *recipe, const char *key);
void moxie_recipe_free(MoxieRecipe *recipe); // plans and runs created from it stay valid

// Predicts the memory use and speed of the recipe on the cluster that its settings cluster.hardware
// and cluster.devices describe. This succeeds even if the run would not fit in memory.
MoxiePlan *moxie_plan_create(const MoxieRecipe *recipe, MoxieError *error);

// moxie_plan_json() returns the JSON that `moxie plan --json` prints. moxie_plan_get() returns one
// top-level field of that JSON, such as "peak_bytes". It returns 0 or 1 for a boolean field such as
// "fits", and NaN for a field that is missing or is neither a number nor a boolean.
const char *moxie_plan_json(const MoxiePlan *plan);
double moxie_plan_get(const MoxiePlan *plan, const char *field);
void moxie_plan_free(MoxiePlan *plan);

// Starts or resumes the run in the recipe's `out` folder, as a single rank on the CPU.
MoxieRun *moxie_run_open(const MoxieRecipe *recipe, MoxieError *error);
long long moxie_run_steps_left(const MoxieRun *run);

// Runs one training step, followed by validation and a checkpoint if they are due. After a step has
// failed, the run can only be closed.
bool moxie_run_step(MoxieRun *run, MoxieError *error);

// moxie_run_metrics_json() returns the latest step's line of metrics.jsonl, without the MXFP8
// statistics. moxie_run_metric() returns one numeric field of that line, such as "loss". Before the
// first step, they return NULL and NaN respectively.
const char *moxie_run_metrics_json(const MoxieRun *run);
double moxie_run_metric(const MoxieRun *run, const char *field);

// Saves a checkpoint of the latest step, and returns when it is complete. This needs
// checkpoint.every > 0.
bool moxie_run_save(MoxieRun *run, MoxieError *error);

// Saves a final checkpoint, unless checkpoint.every is 0 or a step has failed. Then frees the run,
// even if saving failed.
bool moxie_run_close(MoxieRun *run, MoxieError *error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
