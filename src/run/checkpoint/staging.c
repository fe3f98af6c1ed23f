#include "run/checkpoint/staging.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

Staging staging_at(const char *folder) {
    return (Staging){string_copy(folder), string_format("%s/.moxie-partial", folder),
                     .on_bucket = path_is_on_bucket(folder)};
}

char *staging_path(const Staging *staging, const char *file) {
    return string_format("%s/%s", staging->partial, file);
}

// Removes the files that `is_stale` accepts, or all files if it is NULL, but keeps `except`.
static bool remove_files(const char *folder, bool (*is_stale)(const char *), const char *except,
                         Error *error) {
    StringList files;
    bool ok = folder_list(folder, &files, error);
    for (size_t i = 0; ok && i < files.count; i++)
        ok = (is_stale && !is_stale(files.items[i])) || strcmp(files.items[i], except) == 0 ||
             file_remove(folder, files.items[i], error);
    string_list_free(&files);
    return ok;
}

static char *lease_folder(const Staging *staging) {
    return staging_path(staging, ".lease");
}

bool staging_begin(Staging *staging, double lease_seconds, const Notes *notes, Error *error) {
    const bool existed = path_exists(staging->folder);
    if (!folder_create(staging->folder, error))
        return false;
    char *leases = staging->lease ? NULL : lease_folder(staging);
    const LockRequest request = {staging->folder, true, .lease = {leases, lease_seconds, notes}};
    const LockResult result = storage_lock_acquire(&staging->lock, request, error);
    free(leases);
    if (result == LOCK_BUSY)
        return fail_input(error, "another process is writing to %s", staging->folder);
    if (result == LOCK_FAILED)
        return fail_with_context(error, "cannot write to %s", staging->folder);
    staging->lease = staging->lease ? staging->lease : staging->lock.lease;
    staging->created = !existed;
    return lease_check(staging->lease, error) && folder_create(staging->partial, error) &&
           remove_files(staging->partial, NULL, "", error);
}

static bool move_in(const Staging *staging, const char *file, Error *error) {
    char *from = staging_path(staging, file), *to = string_format("%s/%s", staging->folder, file);
    const bool ok = lease_check(staging->lease, error) && file_move(from, to, error);
    free(to);
    free(from);
    return ok;
}

bool staging_commit(Staging *staging, bool (*is_stale)(const char *file), const char *marker,
                    bool marker_first, Error *error) {
    StringList files = {0};
    bool ok = lease_check(staging->lease, error) &&
              (marker_first ? move_in(staging, marker, error)
                            : file_remove(staging->folder, marker, error)) &&
              remove_files(staging->folder, is_stale, marker, error) &&
              folder_list(staging->partial, &files, error);
    for (size_t i = 0; ok && i < files.count; i++)
        ok = strcmp(files.items[i], marker) == 0 || move_in(staging, files.items[i], error);
    string_list_free(&files);
    ok = ok && (marker_first || move_in(staging, marker, error));
    fsync(staging->lock.fd);
    return ok;
}

void staging_close(Staging *staging) {
    if (staging->lock.has_fd) {
        if (lease_check(staging->lease, &(Error){0}))
            remove_files(staging->partial, NULL, "", &(Error){0});
        if (staging->lock.lease) {
            char *folder = lease_folder(staging);
            lease_release(staging->lock.lease);
            staging->lock.lease = NULL; // the flock() lasts until the folders are removed
            rmdir(folder);
            free(folder);
        }
        rmdir(staging->partial);
        if (staging->created)
            rmdir(staging->folder); // succeeds only if the folder is still empty
        storage_lock_release(&staging->lock);
    }
    free(staging->partial);
    free(staging->folder);
    *staging = (Staging){0};
}

// Numbers are written with 15 digits if they all read back unchanged, so that 1e-5 is not written
// as 1.0000000000000001e-5.
bool staging_write_json(const Staging *staging, const char *file, const json_t *json,
                        Error *error) {
    char *text = json_dumps(json, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_t *read_back = json_loads(text, 0, NULL);
    if (!json_equal(json, read_back)) {
        free(text);
        text = json_dumps(json, JSON_INDENT(2));
    }
    char *line = string_format("%s\n", text);
    const bool ok = file_replace_in(staging->partial, file, line, error);
    free(line);
    json_decref(read_back);
    free(text);
    return ok;
}
