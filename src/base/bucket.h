// Object stores that are mounted as folders, and ways with files that are safe on them as on a
// disk. There, a file is stored when it is closed, any call may fail for a while, and a host may
// remember that a name did not exist. Listings are fresh.
#pragma once

#include "base/backoff.h"
#include "base/file.h"

// By the type of the mount that has the path, which need not exist yet.
bool path_is_on_bucket(const char *path);

// Whether an errno tells of the storage rather than of the file.
bool is_storage_fault(int cause);

// After a failure on a bucket that may pass, this waits, longer each time, and says to try again.
// `backoff` starts as STORAGE_BACKOFF. It leaves errno as it was.
bool bucket_retries(const char *path, int cause, Backoff *backoff);

// path_exists() for what another host may just have made. It fails if the storage cannot tell.
bool path_find(const char *path, bool *exists, Error *error);
bool path_appears(const char *path); // false if it fails

// The same by listing its folder, so that a stale "yes" is not believed either.
bool path_find_listed(const char *path, bool *exists, Error *error);

// A folder's names, in any order. Returns 0, or an errno.
int folder_read(const char *path, bool with_hidden, StringList *names);

// Renames a file, or copies and removes it where the mount has no renames.
bool file_move(const char *from, const char *to, Error *error);
