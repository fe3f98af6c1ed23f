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

// Reads the folder's adapter_config.json, if there is one, and locates the base model. Free `peft`
// whether or not this succeeds.
bool peft_folder_read(PeftFolder *peft, ModelFolder *folder, Error *error);
void peft_folder_free(PeftFolder *peft);

// Sets `*size` to the rows of the embedding or output head that the adapter saved, or else to 0.
bool peft_saved_vocab_size(ModelFolder *folder, int64_t *size, Error *error);

// Opens the folder in which to look for `files`, a list that ends with NULL. That is the named
// folder, unless it holds only an adapter and has none of the files. Then it is the base model's
// folder.
bool model_folder_open_holding(ModelFolder *folder, const char *path_or_name,
                               const char *const *files, const Notes *notes, Error *error);
