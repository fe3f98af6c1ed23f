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

// Returns the absolute path, with links resolved if it exists. A leading "~/" is the home folder,
// since shells do not expand it in `key=~/file`.
char *path_absolute(const char *path);

// Like path_absolute(), but a link to a file is not followed. In the Hugging Face cache each file
// is a link into a folder of blobs, where its sibling files could not be found by name.
char *path_absolute_keep_link(const char *path);

const char *last_component(const char *path);

// Resolves `name` relative to the folder that holds `file`. The caller frees the result.
char *path_beside(const char *file, const char *name);

// Returns whether the path is on a bucket, judging by the mount's type. The path need not exist.
bool path_is_on_bucket(const char *path);

// Returns whether an errno is a failure of the storage itself, such as EIO, and not of the file.
bool is_storage_fault(int cause);

// If `cause` is a transient failure on a bucket and retries remain, sleeps and returns true.
// `backoff` starts as STORAGE_BACKOFF. errno is preserved.
bool bucket_wait_to_retry(const char *path, int cause, Backoff *backoff);

// Like path_exists(), but also finds a path that another host has just created. Sets `*exists`, and
// returns false only if the storage fails.
bool path_find(const char *path, bool *exists, Error *error);
bool path_exists_fresh(const char *path); // like path_find(), but a failure counts as absent

// Like path_find(), but lists the parent folder, so it also notices a file that was just removed.
bool path_find_listed(const char *path, bool *exists, Error *error);

// Lists a folder's names, in any order. Returns 0, or an errno.
int folder_read(const char *path, bool with_hidden, StringList *names);
