// Paths, and looking them up on a disk or on a bucket, which is an object store mounted as a
// folder.
//
// On a bucket a file is stored only when it is closed, any call may fail transiently, and a host
// may cache the fact that a name did not exist. Folder listings are never cached.
#pragma once

#include "base/backoff.h"
#include "base/util.h"

bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool path_is_file(const char *path); // anything but a folder
bool folder_has(const char *folder, const char *name);

// The absolute path with links resolved, or made absolute as it is if it does not exist. A leading
// "~/" is the home folder, since shells leave it alone in `key=~/file`.
char *path_absolute(const char *path);

// A model's or a dataset's file is read with those beside it, and in the hub's cache it is a link
// that leads away from them. So of a file, only the folder is resolved.
char *path_among_neighbours(const char *path);

const char *last_component(const char *path);

// `name` as seen from the folder that holds `file`. The caller frees it.
char *path_beside(const char *file, const char *name);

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
