// File and folder operations that are safe on both disks and buckets (mounted object stores; see
// path.h). Errors name the path.
#pragma once

#include "base/path.h"

// Opens a regular file that is not empty. Returns its descriptor, or -1.
int file_open_input(const char *path, int64_t *size, Error *error);

// Returns the whole file followed by a NUL, or NULL on failure.
char *file_read(const char *path, int64_t size_limit, int64_t *size, Error *error);

// Reads a text file through text_from_bytes(). Returns NULL on failure.
char *text_read(const char *path, int64_t size_limit, Error *error);

// These read or write exactly `size` bytes at offset `at`. `path` is only for error messages.
bool file_read_at(int fd, const char *path, int64_t at, void *data, int64_t size, Error *error);
bool file_write_at(int fd, const char *path, int64_t at, const void *data, int64_t size,
                   Error *error);

#define PARTIAL_SUFFIX ".partial"

// A file that appears complete or not at all, even after a power cut. Until it is committed, its
// name ends in PARTIAL_SUFFIX.
typedef struct {
    int fd;
    char *path, *partial_path;
} AtomicFile;

bool atomic_file_open(AtomicFile *file, const char *path, Error *error);
bool atomic_file_commit(AtomicFile *file, Error *error);
void atomic_file_close(AtomicFile *file); // discards the file unless it was committed

// Like atomic_file_open(), but writes a new file under its final name, so a crash may leave it
// incomplete. Use it for files that readers ignore until a manifest lists them.
bool atomic_file_open_in_place(AtomicFile *file, const char *path, Error *error);

// Closes the descriptor, so that the file can be read, but does not commit it.
bool atomic_file_finish(AtomicFile *file, Error *error);

// Like atomic_file_finish(), but syncs first, so that the commit is only a rename.
bool atomic_file_sync(AtomicFile *file, Error *error);

// Writes a new file under its final name, without syncing it.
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

// Removes a folder and all that it holds, if it exists. Links are removed, not followed.
void tree_remove(const char *folder, const char *name);

// These create a folder with its parents. The umask applies to `mode`.
bool folder_create(const char *path, Error *error);
bool folder_create_with_mode(const char *path, unsigned mode, Error *error);

// Lists the names in byte order, without those that start with a dot.
bool folder_list(const char *path, StringList *names, Error *error);
