// The train, validation and test files of a folder, by the names that Hugging Face's `datasets`
// library gives them.
#pragma once

#include <stdbool.h>

// By its name within a folder. A name with the words of several splits has the last of them.
typedef enum { SPLIT_NONE, SPLIT_TRAIN, SPLIT_VALIDATION, SPLIT_TEST, SPLIT_COUNT } DataSplit;

// In any letter case, and before any extension that stands for compression.
bool has_extension(const char *path, const char *extension);

// Whether a name in a folder is of something that is no data, such as a README, a log or a backup.
bool is_metadata(const char *name, bool is_folder);

// Whether a small file holds a key or a password, by its name or by the form of a well-known key.
bool is_secret(const char *path);

// The split that the words of the text name, up to `end`.
DataSplit split_of_words(const char *at, const char *end);
