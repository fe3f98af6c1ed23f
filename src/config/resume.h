// When a run is resumed, each setting that is not given again keeps the run's value.
//
// A value on the command line always overrides the run's. So does a value in a recipe or a model's
// config, unless an earlier command line replaced that same value: `superseded` lists those as
// KEY=VALUE. This lets the user pass the recipe again without repeating the original overrides, and
// still edit the recipe.
#pragma once

#include "config/recipe.h"

typedef struct {
    Entries stored;        // the run's recipe; empty if there is no run to resume
    StringList superseded; // borrowed from `stored`
    bool is_older;         // written by an earlier release, with other defaults and recipes
    int ranks;             // the job's rank count; 0 for the fewest that the layout needs
} Resume;

// Reads the run in the folder that `out` names. An unreadable run is not reported here, but by
// run_folder_claim().
Resume resume_open(const Entries *entries, int ranks);
void resume_close(Resume *resume);

// Restores model.config and model.weights, on which the model's settings and the defaults depend.
void resume_keep_origin(const Resume *resume, Entries *entries);

// Restores all other settings, once the model's settings and the defaults are among the entries. A
// note lists the values that this changes.
void resume_keep_settings(const Resume *resume, Entries *entries, const Notes *notes);

// Restores the run's `env` section.
void resume_keep_variables(const Resume *resume, Entries *entries);

// Adds to the recipe's `superseded` list the values that this command line overrides.
void resume_record(const Resume *resume, const Entries *entries, Recipe *recipe);

// Shrinks the run's micro-batch size if it no longer divides a data-parallel rank's share of the
// batch.
void resume_fit_micro_batch(const Resume *resume, Recipe *recipe, const Notes *notes);
