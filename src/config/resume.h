// When a run is resumed, each setting that is not given again keeps the run's value.
//
// The command line always gives a setting again. So does a recipe or a model's config, unless the
// run has already been told to replace that very value: `superseded` lists those as KEY=VALUE. So a
// recipe may be named again without the settings that once followed it, and editing it still works.
#pragma once

#include "config/recipe.h"

typedef struct {
    Entries stored;        // the run's recipe; empty if there is no run to resume
    StringList superseded; // the run's
    bool is_older;         // an earlier release wrote it, whose defaults and recipes differed
    int ranks;             // of the job; 0 if it will have as many as the layout needs
} Resume;

// Reads the run in the `out` of these entries. One that cannot be read is reported when its folder
// is claimed.
Resume resume_open(const Entries *entries, int ranks);
void resume_close(Resume *resume);

// The few settings on which the model's config and the defaults depend.
void resume_keep_origin(const Resume *resume, Entries *entries);

// All the others, once those are among the entries. A note names what this changes.
void resume_keep_settings(const Resume *resume, Entries *entries, const Notes *notes);

// The run's `env`.
void resume_keep_variables(const Resume *resume, Entries *entries);

// Brings the recipe's `superseded` up to date.
void resume_record(const Resume *resume, const Entries *entries, Recipe *recipe);

// The run's micro-batch gives way if it is more than a data rank now has.
void resume_fit_micro_batch(const Resume *resume, Recipe *recipe, const Notes *notes);
