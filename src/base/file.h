// File and folder operations that are safe on both disks and buckets (mounted object stores; see
// path.h). Errors name the path.
#pragma once

#include "base/path.h"

// Opens a regular file that is not empty. Returns its descriptor, or -1.
int file_open_input(const char *path, int64_t *size, Error *error);

// Returns the whole file followed by a NUL, or NULL on failure. The caller frees the result.
char *file_read(const char *path, int64_t size_limit, int64_t *size, Error *error);

// Reads a UTF-8 or UTF-16 text file, and returns it as UTF-8 without a byte-order mark. Returns
// NULL on failure. The caller frees the text.
char *text_read(const char *path, int64_t size_limit, Error *error);

// These read or write exactly `size` bytes at offset `at`. `path` is the name of the open file. It
// appears in error messages, and a failed read is retried if `path` is on a bucket.
bool file_read_at(int fd, const char *path, int64_t at, void *data, int64_t size, Error *error);
bool file_write_at(int fd, const char *path, int64_t at, const void *data, int64_t size,
                   Error *error);

#define PARTIAL_SUFFIX ".partial"

// A file that appears complete or not at all, even after a power failure. It is written under its
// final name plus PARTIAL_SUFFIX, and atomic_file_commit() syncs it and renames it.
typedef struct {
    int fd;
    char *path, *partial_path;
} AtomicFile;

bool atomic_file_open(AtomicFile *file, const char *path, Error *error);
bool atomic_file_commit(AtomicFile *file, Error *error);
void atomic_file_close(AtomicFile *file); // discards the file unless it was committed

// Like atomic_file_open(), but if `path` does not exist yet, the file is written directly under
// that name. A crash may then leave it incomplete, so use this for files that readers ignore until
// a manifest lists them.
bool atomic_file_open_in_place(AtomicFile *file, const char *path, Error *error);

// Closes the descriptor, so that the file can be read, but does not commit it.
bool atomic_file_close_fd(AtomicFile *file, Error *error);

// Like atomic_file_close_fd(), but calls fsync() first, so that a later commit only has to rename
// the file.
bool atomic_file_sync(AtomicFile *file, Error *error);

// Writes a new file directly under its final name, without fsync(). If the file already exists, it
// is left unchanged, and that is not an error.
bool file_create(const char *path, const char *text, Error *error);

// Writes a whole file atomically, with retries on a bucket.
bool file_replace(const char *path, const char *text, Error *error);
bool file_replace_in(const char *folder, const char *name, const char *text, Error *error);

// Renames a file, or copies and removes it if the file system does not support renaming.
bool file_move(const char *from, const char *to, Error *error);

// Makes `to` a reflink, which is a copy-on-write clone, of `from`. Returns false if the file system
// does not support reflinks.
bool file_reflink(const char *from, const char *to);

// The bytes that this user may still write on the disk that holds `path`, or INT64_MAX if unknown.
int64_t disk_free_bytes(const char *path);

bool file_remove(const char *folder, const char *name, Error *error); // succeeds if it is missing

// Removes the folder `folder`/`name` and everything in it, or `folder` itself if `name` is empty.
// Symbolic links are removed, not followed. Errors are ignored.
void tree_remove(const char *folder, const char *name);

// These create a folder with its parents. The umask applies to `mode`.
bool folder_create(const char *path, Error *error);
bool folder_create_with_mode(const char *path, unsigned mode, Error *error);

// Lists the names in a folder, sorted as by strcmp(). Names that start with a dot are left out.
bool folder_list(const char *path, StringList *names, Error *error);
