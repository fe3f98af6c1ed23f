// libmoxie: plan and train models of the GLM-5 and DeepSeek-V3 family from your own program.
//
// A call that can fail returns NULL or false, and fills in `error` unless that is NULL. The library
// prints nothing and catches no signal. One thread at a time may use a handle. Text that a handle
// returns lasts until the next call with that handle.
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
    int status; // as `moxie` would exit: 2 for bad input, and 1 for any other failure
    char message[2048];
} MoxieError;

// Is told what the user should know but need not stop for.
typedef void (*MoxieNote)(void *context, const char *message);

const char *moxie_version(void);

// `name` is what `moxie train` takes for RECIPE, and `settings` are key=value, ending with NULL.
// Each of the arguments may be NULL. The recipe's plans and runs use `note` too.
MoxieRecipe *moxie_recipe_load(const char *name, const char *const *settings, MoxieNote note,
                               void *context, MoxieError *error);

// A setting's resolved value, or NULL if there is no such key.
const char *moxie_recipe_get(MoxieRecipe *recipe, const char *key);
void moxie_recipe_free(MoxieRecipe *recipe); // its plans and runs may outlast it

// For cluster.hardware and cluster.devices. A plan that does not fit is no failure.
MoxiePlan *moxie_plan_create(const MoxieRecipe *recipe, MoxieError *error);

// What `moxie plan --json` prints, and a number of that such as "peak_bytes". A flag such as
// "fits" is 0 or 1, and what is no number is NaN.
const char *moxie_plan_json(const MoxiePlan *plan);
double moxie_plan_get(const MoxiePlan *plan, const char *field);
void moxie_plan_free(MoxiePlan *plan);

// Starts the run in `out`, or resumes it, as one rank on the CPU.
MoxieRun *moxie_run_open(const MoxieRecipe *recipe, MoxieError *error);
long long moxie_run_steps_left(const MoxieRun *run);

// With its validation and checkpoint, if they are due. After a step has failed, only close the run.
bool moxie_run_step(MoxieRun *run, MoxieError *error);

// The latest step's line of metrics.jsonl, less its MXFP8 numerics, and a number of that such as
// "loss". Before a step they are NULL and NaN.
const char *moxie_run_metrics_json(const MoxieRun *run);
double moxie_run_metric(const MoxieRun *run, const char *field);

// Returns once the latest step's checkpoint is whole. It needs checkpoint.every above 0.
bool moxie_run_save(MoxieRun *run, MoxieError *error);

// Saves, unless checkpoints are off or a step has failed. It frees the run in any case.
bool moxie_run_close(MoxieRun *run, MoxieError *error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
