// The train, validation and test files of a folder, by the names that Hugging Face's `datasets`
// library gives them.
#pragma once

#include "io/data/inputs.h"

// Whether a name in a folder is of something that is no data, such as a README, a log or a backup.
bool is_metadata(const char *name, bool is_folder);

// Whether a small file holds a key or a password, by its name or by the form of a well-known key.
bool is_secret(const char *path);

// The split that the words of the text name, up to `end`.
DataSplit split_of_words(const char *at, const char *end);

// Removes the scripts from a folder's files if most of its bytes are data, and so it is no folder
// of source code.
void pass_over_scripts(Inputs *found, const DataContext *data_context);

typedef struct {
    const char *path; // the folder or the pattern
    size_t root_size; // of the start that all the found paths share, whose names do not count
    bool is_pattern;
} Search;

// Sets the split of each input that the search found, and removes those that are not wanted.
bool select_splits(Inputs *found, const DataContext *data_context, Search search, Error *error);
