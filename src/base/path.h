// Path manipulation and lookup. The lookups work on disks and on buckets. A bucket is an object
// store, such as GCS or S3, that is mounted as a folder.
//
// On a bucket, a file is stored only when it is closed, and any call may fail transiently. A host
// may also cache a failed lookup, and so keep reporting that a file is missing after another host
// has created it. Folder listings are never cached.
#pragma once

#include "base/backoff.h"
#include "base/util.h"

bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool path_is_file(const char *path); // anything but a folder
bool folder_has(const char *folder, const char *name);

// Returns the absolute path, with symbolic links resolved if the path exists. A leading "~/" is
// expanded to the home folder, because the shell may leave it unexpanded in an argument such as
// `data.path=~/file`. The caller frees the result.
char *path_absolute(const char *path);

// Like path_absolute(), but does not follow a symbolic link to a file. In the Hugging Face cache,
// each of a model's files is a link to a blob that is named after its hash. Following the link
// would lead out of the folder in which the model's other files can be found by name.
char *path_absolute_keep_link(const char *path);

const char *last_component(const char *path);

// Resolves `name` relative to the folder that holds `file`. The caller frees the result.
char *path_beside(const char *file, const char *name);

// Returns whether the path is on a bucket, judging by the mount's type. The path need not exist.
bool path_is_on_bucket(const char *path);

// Returns whether the errno value `cause` means that the storage or the connection to it failed, as
// EIO does. Errors about a particular file, such as ENOENT and EACCES, do not count.
bool is_storage_fault(int cause);

// Decides whether to retry a call on `path` that failed with the errno value `cause`. If that is a
// storage failure on a bucket and retries remain, this sleeps and returns true. Initialize
// `backoff` to STORAGE_BACKOFF. This function does not change errno.
bool bucket_wait_to_retry(const char *path, int cause, Backoff *backoff);

// Like path_exists(), but also finds a path that another host has just created. Sets `*exists`, and
// returns false only if the storage fails.
bool path_find(const char *path, bool *exists, Error *error);
bool path_exists_uncached(const char *path); // like path_find(), but a failure counts as absent

// Like path_find(), but checks the listing of the parent folder. A cached lookup may still find a
// file that another host has just removed, whereas the listing does not.
bool path_find_listed(const char *path, bool *exists, Error *error);

// Lists the names in a folder, in no particular order. Returns 0 on success, or else an errno
// value.
int folder_read(const char *path, bool with_hidden, StringList *names);
