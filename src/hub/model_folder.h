// A model's files, in a folder or by its name on the Hugging Face hub.
#pragma once

#include "base/util.h"

// Whether `text` is ORGANISATION/MODEL or ORGANISATION/MODEL@REVISION, and no file has that path.
bool hub_is_name(const char *text);

typedef struct {
    char *path; // the folder itself, or the model's snapshot in the cache
    char *name; // for messages: the folder, or ORGANISATION/MODEL@COMMIT
    const Notes *notes;
} ModelFolder;

// Close it whether or not this succeeds.
bool model_folder_open(ModelFolder *folder, const char *path_or_name, const Notes *notes,
                       Error *error);
void model_folder_close(ModelFolder *folder);

// Sets `*path`, which the caller frees, to one of its files, downloading that if need be. The path
// is NULL if the model has no such file, which is no failure.
bool model_folder_find(ModelFolder *folder, const char *file, char **path, Error *error);
