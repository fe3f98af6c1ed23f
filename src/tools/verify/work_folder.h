// The work folder, and the commands that a trial runs in it. All their paths are relative to it.
#pragma once

#include "run/recipe/draft.h"
#include "tools/verify/child.h"
#include "tools/verify/inputs.h"
#include "tools/verify/items.h"

// Why a trial did not reach its end.
typedef enum {
    FAILURE_RUN,           // a command ran and failed, or what it left was wrong
    FAILURE_UNSUPPORTED,   // it cannot run on this machine
    FAILURE_MISSING_INPUT, // the card has one that was not given this time
    FAILURE_BAD_INPUT,     // bad input
    FAILURE_STOPPED,       // by a signal, or since no command could be started
} CheckFailure;

struct WorkFolder {
    const Card *card;
    const CardInputs *inputs;
    const StringList *tuning; // the settings of a tuning run
    char *folder;
    bool is_kept;
    Signals signals;
    json_t *outcomes; // each command's status and last words, so that what items share runs once

    json_t *evidence; // of the trial that is under way
    CheckFailure failure;
};

// In `folder`, which must be new or empty and is kept; or if that is NULL, in a temporary one.
// Close it whether or not this succeeds.
bool bench_open(WorkFolder *work, const Card *card, const CardInputs *inputs, const char *folder,
                Error *error);
void bench_close(WorkFolder *work);

// Removes what has a name that begins so, unless the folder is kept.
void work_remove_files(const WorkFolder *work, const char *prefix);

// The absolute path of a name in the folder. The caller frees it.
char *work_path(const WorkFolder *work, const char *name);

bool work_has_input(const WorkFolder *work,
                    InputRole role); // by the card, whether or not it was given now
bool work_require_input(WorkFolder *work, InputRole role, Error *error);

// The first name of an input that was given, or NULL.
const char *work_input(const WorkFolder *work, InputRole role);

// `moxie`, then the words. Adds the command to the evidence. If `output` is NULL and the command
// has run before, that outcome stands.
bool work_run(WorkFolder *work, const Draft *words, char **output, Error *error);

static inline json_t *work_observed(const WorkFolder *work) {
    return json_object_get(work->evidence, "observed");
}
