// The work folder, and the commands that a trial runs in it. All their paths are relative to it.
#pragma once

#include "base/process.h"
#include "run/recipe/draft.h"
#include "tools/verify/inputs.h"
#include "tools/verify/items.h"

// Why a trial did not reach its end.
typedef enum {
    SETBACK_FAILED,      // a command ran and failed, or what it left was wrong
    SETBACK_UNFIT,       // it cannot run on this machine
    SETBACK_LACKS_INPUT, // the card has one that was not given this time
    SETBACK_REFUSED,     // bad input
    SETBACK_STOPPED,     // by a signal, or since no command could be started
} Setback;

struct WorkFolder {
    const Card *card;
    const CardInputs *inputs;
    const StringList *tuning; // the settings of a tuning run
    char *folder;
    bool keeps;
    Signals signals;
    json_t *ran; // each command's status and last words, so that what items share runs once

    json_t *evidence; // of the trial that is under way
    Setback setback;
};

// In `folder`, which must be new or empty and is kept; or if that is NULL, in a temporary one.
// Close it whether or not this succeeds.
bool bench_open(WorkFolder *bench, const Card *card, const CardInputs *inputs, const char *folder,
                Error *error);
void bench_close(WorkFolder *bench);

// Removes what has a name that begins so, unless the folder is kept.
void bench_tidy(const WorkFolder *bench, const char *prefix);

// The absolute path of a name in the folder. The caller frees it.
char *bench_path(const WorkFolder *bench, const char *name);

bool bench_has(const WorkFolder *bench,
               InputRole role); // by the card, whether or not it was given now
bool bench_needs(WorkFolder *bench, InputRole role, Error *error);

// The first name of an input that was given, or NULL.
const char *bench_input(const WorkFolder *bench, InputRole role);

// `moxie`, then the words. Adds the command to the evidence. If `output` is NULL and the command
// has run before, that outcome stands.
bool bench_run(WorkFolder *bench, const Draft *words, char **output, Error *error);

static inline json_t *bench_observed(const WorkFolder *bench) {
    return json_object_get(bench->evidence, "observed");
}
