#include "run/train/run_folder.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "config/stored_run.h"
#include "run/hf/base_folder.h"
#include "run/log/history.h"
#include "run/recipe/load.h"

static const char LAST_SAVE[] = "last_checkpoint.json";
enum { LAST_SAVE_VERSION = 1 };

RunFolder run_folder_of(const Recipe *recipe) {
    return (RunFolder){string_format("%s/checkpoints", recipe->out),
                       .on_bucket = recipe_on_bucket(recipe, recipe->out)};
}

static bool lock_folder(RunFolder *folder, const Recipe *recipe, const Notes *notes, Error *error) {
    char *path = string_format("%s/.lock", recipe->out),
         *leases = string_format("%s/.lease", recipe->out);
    const LockRequest request = {path, .storage = folder->on_bucket ? LOCK_AS_BUCKET : LOCK_AS_DISK,
                                 .lease = {leases, recipe->lease.seconds, notes}};
    const LockResult result = storage_lock_acquire(&folder->lock, request, error);
    folder->lease = folder->lock.lease;
    free(leases);
    free(path);
    return result == LOCK_BUSY ? fail_input(error, "it is in use by another process")
                               : result == LOCK_ACQUIRED;
}

// The only result of a run without checkpoints is its metrics, and restarting the run overwrites
// them. To avoid losing that result, a restart must use the same data and at least as many steps.
static bool check_unsaved_run(const Recipe *stored, const Recipe *recipe, Error *error) {
    const Setting *path = setting_find(SETTINGS, "data.path");
    char *before = setting_describe(path, stored), *now = setting_describe(path, recipe);
    const bool same = strcmp(before, now) == 0 && recipe->train.steps >= stored->train.steps;
    free(now);
    free(before);
    return same || fail_input(error, "it holds the metrics of a run with no checkpoint that used "
                                     "other data or more steps; choose another `out`");
}

static bool check_stored_recipe(const char *path, const char *checkpoints, const Recipe *recipe,
                                Error *error) {
    char *text = text_read(path, 1 << 20, error);
    if (!text)
        return false;
    Recipe stored = {0};
    const bool ok =
        (starts_with(text, RUN_RECIPE_HEADING) ||
         fail_input(error,
                    "it has a recipe.yaml that Moxie did not write; choose another `out`")) &&
        recipe_parse(&stored, text, path, error) && recipe_check_resume(&stored, recipe, error) &&
        (stored.checkpoint.every || stored.data.mock || path_exists_uncached(checkpoints) ||
         check_unsaved_run(&stored, recipe, error));
    free(text);
    recipe_free(&stored);
    return ok;
}

static bool check_contents(RunFolder *folder, const Recipe *recipe, Error *error) {
    char *path = string_format("%s/recipe.yaml", recipe->out);
    bool ok = path_find(path, &folder->had_run, error);
    if (ok && folder->had_run)
        ok = check_stored_recipe(path, folder->checkpoints, recipe, error);
    else if (ok && (history_exists(recipe->out) || path_exists_uncached(folder->checkpoints) ||
                    folder_has(recipe->out, LAST_SAVE) || folder_has(recipe->out, "ranks.json") ||
                    folder_has(recipe->out, "trace.json")))
        ok = fail_input(error, "it has a run's files but no recipe.yaml; choose another `out`");
    free(path);
    return ok && (!recipe->checkpoint.every || base_check_ownership(recipe->out, error));
}

bool run_folder_claim(RunFolder *folder, const Recipe *recipe, const Notes *notes, Error *error) {
    folder->is_claimed = folder->is_claimed || (folder_create(recipe->out, error) &&
                                                lock_folder(folder, recipe, notes, error) &&
                                                check_contents(folder, recipe, error));
    return folder->is_claimed ||
           fail_with_context(error, "cannot use the run folder %s", recipe->out);
}

bool run_folder_check_shared(Job *job, const char *out, Error *error) {
    if (job->comm.size == 1)
        return true;
    // The name is random, so that neither an old file nor a host's cache can affect the result.
    unsigned long long number = entropy_bits();
    comm_broadcast(&job->comm, 0, &number, sizeof number);
    char *path = string_format("%s/.shared-%016llx", out, number);
    bool found;
    const bool ok =
        comm_all_ok(&job->comm, !job_is_rank_zero(job) || file_replace(path, "\n", error), error) &&
        comm_all_ok(
            &job->comm,
            path_find(path, &found, error) &&
                (found || fail_input(error,
                                     "on this rank, %s is not the same folder as on rank 0; "
                                     "checkpoints need `out` to be a folder that all hosts share",
                                     out)),
            error);
    if (job_is_rank_zero(job))
        unlink(path);
    free(path);
    return ok;
}

void run_folder_record_save(const char *out, int64_t step) {
    char *text =
        string_format("{\"version\": %d, \"step\": %lld}\n", LAST_SAVE_VERSION, (long long)step);
    file_replace_in(out, LAST_SAVE, text, &(Error){0});
    free(text);
}

static bool remember_step(void *last_step, json_t *line, Error *error) {
    *(int64_t *)last_step = json_get_integer(line, "step");
    return true;
}

// A run with a version 1 recipe has no last_checkpoint.json. It must have saved a checkpoint if it
// ended normally (it then has ranks.json), or if it went past a step at which a save was due.
static bool infer_last_save(const char *out, int64_t *step, Error *error) {
    Entries stored = {0};
    int64_t every = 0, last = 0;
    if (stored_run_read(&stored, out, SOURCE_RECIPE, &(Error){0}) &&
        stored_integer(&stored, "version", RECIPE_VERSION) == 1)
        every = stored_integer(&stored, "checkpoint.every", 0);
    entries_free(&stored);
    if (every <= 0 || !history_exists(out))
        return true;
    const bool ok = history_read(out, remember_step, &last, error);
    *step = folder_has(out, "ranks.json") ? last : (last - 1) / every * every;
    return ok;
}

bool run_folder_last_save(const char *out, int64_t *step, Error *error) {
    char *path = string_format("%s/%s", out, LAST_SAVE);
    json_t *record = NULL;
    bool found;
    *step = 0;
    bool ok = path_find(path, &found, error) &&
              (found ? (record = json_object_read(path, 1 << 10, error)) != NULL
                     : infer_last_save(out, step, error));
    const double version = json_get_number(record, "version");
    if (version > LAST_SAVE_VERSION)
        ok = fail_input(error, "%s has version %g, which needs a newer Moxie", path, version);
    else if (record)
        *step = json_get_integer(record, "step");
    json_decref(record);
    free(path);
    return ok;
}

bool run_folder_write_recipe(const Recipe *recipe, Error *error) {
    char *yaml = recipe_to_yaml(recipe);
    char *text = string_format("%s Give this file to `moxie train` to resume the run.\n%s",
                               RUN_RECIPE_HEADING, yaml);
    const bool ok = file_replace_in(recipe->out, "recipe.yaml", text, error);
    free(text);
    free(yaml);
    return ok;
}

void run_folder_close(RunFolder *folder) {
    storage_lock_release(&folder->lock);
    free(folder->checkpoints);
    *folder = (RunFolder){0};
}
