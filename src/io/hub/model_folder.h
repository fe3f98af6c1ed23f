// A model's files, in a folder or by its name on the Hugging Face hub.
#pragma once

#include "config/hub_name.h"

typedef struct HubModel HubModel;

typedef struct {
    char *path; // the folder itself, or the model's snapshot in the cache
    char *name; // for messages: the folder, or ORGANIZATION/MODEL@COMMIT
    const Notes *notes;
    HubModel *hub; // NULL for a folder
    bool guessed;  // a file was assumed absent because the hub was unreachable
} ModelFolder;

// Close the folder whether or not this succeeds. A branch is resolved to a commit here, and all
// files then come from that commit.
bool model_folder_open(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                       Error *error);

// Like model_folder_open(), but uses the branch's cached commit if there is one.
bool model_folder_open_cached(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                              Error *error);
void model_folder_close(ModelFolder *folder);

// Sets `*path`, which the caller frees, to one of the model's files, and downloads it if necessary.
// The path is NULL if the model has no such file, which is not a failure. If the hub is
// unreachable, a cached model is assumed to have only its cached files.
bool model_folder_find(ModelFolder *folder, const char *file, char **path, Error *error);

// Like model_folder_find(), but a missing file is an error.
bool model_folder_require(ModelFolder *folder, const char *file, char **path, Error *error);
