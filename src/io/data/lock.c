#include "io/data/lock.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/file.h"
#include "base/text.h"

// On a bucket (mounted object storage), the lock is a lease, which is kept in a folder. A holder
// that fails writes its error to a new file in that folder, whose name starts with this prefix.
static const char FAILURE_PREFIX[] = "failure-";

// Sets `error` from a stored failure, and returns false. The stored text is a letter for the
// error's kind (I for input, R for run), followed by its message.
static bool fail_as(const char *text, Error *error) {
    error_set(error, text[0] == 'I' ? ERROR_INPUT : ERROR_RUN, "%s", text + 1);
    return false;
}

bool data_lock_try(DataLock *lock, const char *path) {
    const int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return false;
    if (file_lock_try(fd, path) != LOCK_ACQUIRED) {
        close(fd);
        return false;
    }
    *lock = (DataLock){{true, fd}, string_copy(path)};
    return true;
}

// Returns the name of a failure file in the folder, or NULL. The caller frees it.
static char *find_failure(const char *folder) {
    StringList names = {0};
    char *found = NULL;
    if (path_exists_uncached(folder))
        folder_list(folder, &names, &(Error){0});
    for (size_t i = 0; !found && i < names.count; i++)
        found = starts_with(names.items[i], FAILURE_PREFIX) ? string_copy(names.items[i]) : NULL;
    string_list_free(&names);
    return found;
}

typedef struct {
    DataContext *data_context;
    const char *folder;
    LockedWork work;
    char *old_failure; // the name of a failure file that predates this wait, or NULL
    bool is_done;
} Waiter;

static void report_waiting(void *context) {
    const Waiter *waiter = context;
    data_report_progress(waiter->data_context, "waiting for another process to finish with",
                         waiter->work.what, 0, 0);
}

static bool check_last_holder(void *context, int fd, Error *error) {
    char left[sizeof error->message] = "";
    return pread(fd, left, sizeof left - 1, 0) <= 0 || fail_as(left, error);
}

// Whether to go on waiting for the lease. It returns false if another process has finished the
// work, or has failed at it since this wait began.
static bool is_still_wanted(void *context, Error *error) {
    Waiter *waiter = context;
    waiter->is_done = waiter->work.is_done && waiter->work.is_done(waiter->work.context);
    char *name = waiter->is_done ? NULL : find_failure(waiter->folder), *text = NULL;
    if (name && !(waiter->old_failure && strcmp(name, waiter->old_failure) == 0)) {
        char *path = string_format("%s/%s", waiter->folder, name);
        text = file_read(path, 1 << 20, &(int64_t){0}, error);
        free(path);
    }
    const bool is_wanted = !waiter->is_done && (!text || fail_as(text, error));
    free(text);
    free(name);
    return is_wanted;
}

bool data_lock_take(DataLock *lock, DataContext *data_context, const char *path, LockedWork work,
                    Error *error) {
    char *folder = string_format("%s.d", path); // `path` itself may be a stale lock file
    Waiter waiter = {data_context, folder, work, find_failure(folder)};
    const LockRequest request = {path,
                                 .lease = {folder, data_context->recipe->lease.seconds,
                                           data_context->notes, is_still_wanted, &waiter},
                                 .on_busy = report_waiting, .on_locked = check_last_holder};
    const bool ok =
        storage_lock_acquire(&lock->held, request, error) == LOCK_ACQUIRED || waiter.is_done;
    lock->path = ok ? string_copy(lock->held.lease ? folder : path) : NULL;
    if (lock->held.lease && waiter.old_failure)
        file_remove(folder, waiter.old_failure, &(Error){0});
    free(waiter.old_failure);
    free(folder);
    return ok;
}

void data_lock_release(DataLock *lock, const Error *failure) {
    char *text =
        failure ? string_format("%c%s", failure->kind == ERROR_INPUT ? 'I' : 'R', failure->message)
                : NULL;
    const bool had_lease = lock->held.lease;
    // Once the file is unlinked, only the processes that are already waiting can read the message.
    if (lock->held.has_fd && unlink(lock->path) == 0 && text)
        dprintf(lock->held.fd, "%s", text);
    if (had_lease && text) {
        char *path = string_format("%s/%s%016llx", lock->path, FAILURE_PREFIX, entropy_bits());
        file_create(path, text, &(Error){0});
        free(path);
    }
    storage_lock_release(&lock->held);
    if (had_lease)
        rmdir(lock->path);
    free(text);
    free(lock->path);
}
