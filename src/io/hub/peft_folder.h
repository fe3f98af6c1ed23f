// A folder that holds a PEFT adapter. The model that the adapter changes is either in the same
// folder, or in the one that the adapter's config names.
#pragma once

#include <jansson.h>

#include "io/hub/model_folder.h"

// PEFT's two file names, and the prefix of the tensor names in its weights file.
extern const char PEFT_CONFIG[], PEFT_WEIGHTS[], PEFT_PREFIX[];

typedef struct {
    json_t *config; // NULL if the folder has no adapter
    char *base;     // the base model's path or hub name; NULL if it is in the same folder
} PeftFolder;

// Free the result whether or not this succeeds.
bool peft_folder_read(PeftFolder *peft, ModelFolder *folder, Error *error);
void peft_folder_free(PeftFolder *peft);

// Sets `*size` to the rows of the embedding or output head that the adapter saved, or else to 0.
bool peft_saved_vocab_size(ModelFolder *folder, int64_t *size, Error *error);

// Opens a model's folder. If that holds an adapter but neither its base model nor any of `files`,
// opens the base model's folder instead. `files` ends with NULL.
bool model_folder_open_holding(ModelFolder *folder, const char *path_or_name,
                               const char *const *files, const Notes *notes, Error *error);
