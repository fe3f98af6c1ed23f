// Reads the splits that a dataset card declares under `configs`, as Hugging Face's datasets does.
// The card is the YAML header of a folder's README.md.
#pragma once

#include "io/data/classify.h"

// Applies the default config of the card in `folder`, if there is one, to the files that were found
// under that folder. It sets the split of each file that the config declares, and marks the others
// as skipped. Fails if there is no default config, or if files that `use` needs are missing.
bool dataset_card_apply(const char *folder, InputFile *files, size_t count, InputUse use,
                        Error *error);
