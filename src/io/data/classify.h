// What a raw file holds, by its name and by how it begins.
#pragma once

#include "io/data/inputs.h"

// Fills in the input, whose path is set. Refuses a file that Moxie cannot read as what it is.
bool input_classify(const DataContext *data_context, Input *input, Error *error);

// In any letter case, and before any extension that stands for compression.
bool has_extension(const char *path, const char *extension);
