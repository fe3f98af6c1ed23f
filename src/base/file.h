// Files and folders, with errors that name the path.
#pragma once

#include "base/path.h"

// Opens a regular file that is not empty. Returns its descriptor, or -1.
int file_open_input(const char *path, int64_t *size, Error *error);

// The whole file, with a NUL after it, or NULL.
char *file_read(const char *path, int64_t size_limit, int64_t *size, Error *error);

// Reads a text file through text_from_bytes(). Returns NULL on failure.
char *text_read(const char *path, int64_t size_limit, Error *error);

// These transfer all `size` bytes. `path` is for messages.
bool file_read_at(int fd, const char *path, int64_t at, void *data, int64_t size, Error *error);
bool file_write_at(int fd, const char *path, int64_t at, const void *data, int64_t size,
                   Error *error);

// The XXH3-64 of those bytes.
bool file_checksum(int fd, const char *path, int64_t at, int64_t size, uint64_t *checksum,
                   Error *error);

#define PARTIAL_SUFFIX ".partial"

// A file that appears whole or not at all, even across a power cut. Until then its name has that
// suffix.
typedef struct {
    int fd;
    char *path, *partial_path;
} AtomicFile;

bool atomic_file_open(AtomicFile *file, const char *path, Error *error);
bool atomic_file_commit(AtomicFile *file, Error *error);
void atomic_file_close(AtomicFile *file); // discards it unless committed

// For a file that counts only once another says so. If it is new it is written under its own name,
// where a failure or a kill may leave a part of it.
bool atomic_file_open_in_place(AtomicFile *file, const char *path, Error *error);

// Ends the writing, so that the file can be read, but does not commit it.
bool atomic_file_finish(AtomicFile *file, Error *error);

// The same, and durably, so that all that is left for the commit is a rename.
bool atomic_file_store(AtomicFile *file, Error *error);

// Writes a new file under its final name, without syncing it.
bool file_create(const char *path, const char *text, Error *error);

// Writes a whole file atomically, with retries on a bucket.
bool file_replace(const char *path, const char *text, Error *error);

// Renames a file, or copies and removes it where the mount has no renames.
bool file_move(const char *from, const char *to, Error *error);

// Makes `to` a reflink of `from`: a copy that shares its blocks until either is written. False if
// the file system cannot.
bool file_reflink(const char *from, const char *to);

// The bytes that this user may still write on the disk that has `path`; INT64_MAX if it does not
// say.
int64_t disk_free_bytes(const char *path);

bool file_remove(const char *folder, const char *name, Error *error); // it need not exist

// It need not exist. Links are removed, not followed.
void tree_remove(const char *folder, const char *name);

bool folder_create(const char *path, Error *error); // with its parents

// Names in byte order, without those that start with a dot.
bool folder_list(const char *path, StringList *names, Error *error);
