// A model's files, in a folder or by its name on the Hugging Face hub.
#pragma once

#include "config/hub_name.h"

typedef struct HubModel HubModel;

typedef struct {
    char *path; // the folder itself, or the model's snapshot in the cache
    char *name; // for messages: the folder, or ORGANISATION/MODEL@COMMIT
    const Notes *notes;
    HubModel *hub; // NULL for a folder
    bool guessed;  // some file was taken to be absent only since the hub could not be asked
} ModelFolder;

// Close it whether or not this succeeds. A branch is resolved here, and all files are that
// commit's.
bool model_folder_open(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                       Error *error);

// The same, but a branch stays at the commit that the cache has for it, if any.
bool model_folder_reopen(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                         Error *error);
void model_folder_close(ModelFolder *folder);

// Sets `*path`, which the caller frees, to one of its files, downloading that if need be. The path
// is NULL if the model has no such file, which is no failure. With the hub out of reach, a model
// that is in the cache has just the files that are there.
bool model_folder_find(ModelFolder *folder, const char *file, char **path, Error *error);

// The same for a file that it must have.
bool model_folder_require(ModelFolder *folder, const char *file, char **path, Error *error);
