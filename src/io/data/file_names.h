// Recognizes splits, metadata and secrets by file name. Split names follow Hugging Face's datasets.
#pragma once

#include <stdbool.h>

// If a file name mentions several splits, the split that is listed last here wins.
typedef enum { SPLIT_NONE, SPLIT_TRAIN, SPLIT_VALIDATION, SPLIT_TEST, SPLIT_COUNT } DataSplit;

// Ignores letter case, and a compression extension such as .gz after `extension`.
bool has_extension(const char *path, const char *extension);
bool has_any_extension(const char *path, const char *const *extensions); // the list ends with NULL

extern const char *const COMPRESSED_EXTENSIONS[]; // ends with NULL

// Whether a file or folder name marks something that is not data, such as a README or a log.
bool is_metadata(const char *name, bool is_folder);

// Whether a small file holds a key or a password, judging by its name or by well-known key formats.
bool is_secret(const char *path);

// Returns the split named by a word (such as "train") between `at` and `end`, or SPLIT_NONE.
DataSplit split_from_name(const char *at, const char *end);
