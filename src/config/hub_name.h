// Validates the names of models, revisions and files on the Hugging Face hub. They come from users
// and servers and become paths in the cache, so each is checked here first.
#pragma once

#include "base/util.h"

enum { COMMIT_LENGTH = 40 };

typedef struct {
    char repository[200]; // ORGANIZATION/MODEL
    char revision[200];   // a branch, a tag or a commit
} HubName;

// Reads ORGANIZATION/MODEL or ORGANIZATION/MODEL@REVISION. The default revision is main.
bool hub_name_parse(HubName *name, const char *text);

// Whether `text` is ORGANIZATION/MODEL or ORGANIZATION/MODEL@REVISION, and no file has that path.
// Anything that ends in a file extension such as .json or .yaml is treated as a path.
bool hub_is_name(const char *text);

bool is_commit(const char *text);
bool is_sha1(const char *text);
bool is_sha256(const char *text);
bool is_etag(const char *text);
bool is_file_name(const char *text); // a single path component, other than . and ..
