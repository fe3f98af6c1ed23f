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

// Loads a recipe. `name` is what `moxie train` takes as RECIPE, and `settings` is a list of
// key=value strings that ends with NULL. Any argument may be NULL. Warnings go to `note`,
// including those of any plan or run created from the recipe.
MoxieRecipe *moxie_recipe_load(const char *name, const char *const *settings, MoxieNote note,
                               void *context, MoxieError *error);

// Returns a setting's resolved value, or NULL if there is no such key.
const char *moxie_recipe_get(MoxieRecipe *recipe, const char *key);
void moxie_recipe_free(MoxieRecipe *recipe); // plans and runs created from it stay valid

// Plans the recipe for its cluster.hardware and cluster.devices. This succeeds even if the plan
// does not fit in memory.
MoxiePlan *moxie_plan_create(const MoxieRecipe *recipe, MoxieError *error);

// The first returns the JSON that `moxie plan --json` prints. The second returns a numeric field of
// it, such as "peak_bytes". A boolean field such as "fits" is 0 or 1. Anything else gives NaN.
const char *moxie_plan_json(const MoxiePlan *plan);
double moxie_plan_get(const MoxiePlan *plan, const char *field);
void moxie_plan_free(MoxiePlan *plan);

// Starts or resumes the run in the recipe's `out` folder, as a single rank on the CPU.
MoxieRun *moxie_run_open(const MoxieRecipe *recipe, MoxieError *error);
long long moxie_run_steps_left(const MoxieRun *run);

// Runs one training step, followed by validation and a checkpoint if they are due. After a step has
// failed, the run can only be closed.
bool moxie_run_step(MoxieRun *run, MoxieError *error);

// These return the latest step's line of metrics.jsonl, without its MXFP8 statistics, and one
// numeric field of it, such as "loss". Before the first step they return NULL and NaN.
const char *moxie_run_metrics_json(const MoxieRun *run);
double moxie_run_metric(const MoxieRun *run, const char *field);

// Saves a checkpoint of the latest step, and returns when it is complete. This needs
// checkpoint.every > 0.
bool moxie_run_save(MoxieRun *run, MoxieError *error);

// Saves a checkpoint, unless checkpoints are off or a step has failed. It always frees the run.
bool moxie_run_close(MoxieRun *run, MoxieError *error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
