// The names that come from users and servers. Each becomes part of a path in the cache, so each is
// checked here first.
#pragma once

#include "base/util.h"

enum { COMMIT_LENGTH = 40 };

typedef struct {
    char repository[200]; // ORGANISATION/MODEL
    char revision[200];   // a branch, a tag or a commit
} HubName;

// Reads ORGANISATION/MODEL or ORGANISATION/MODEL@REVISION. The default revision is main.
bool hub_name_parse(HubName *name, const char *text);

// Whether `text` is ORGANISATION/MODEL or ORGANISATION/MODEL@REVISION, and no file has that path.
// What ends as a file's name does, such as in .json or .yaml, is a path unless it has a revision.
bool hub_is_name(const char *text);

bool is_commit(const char *text);
bool is_sha1(const char *text);
bool is_sha256(const char *text);
bool is_etag(const char *text);
bool is_file_name(const char *text); // with no folder

// For use as one part of a URL's path. The caller frees it.
char *url_escape(const char *text);
