#include "io/data/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/bucket.h"
#include "base/entropy.h"
#include "base/text.h"

// On a bucket, a holder that fails leaves its message beside the lease, under a new name.
static const char FAILURE_PREFIX[] = "failure-";

static char *failure_to_text(const Error *failure) {
    return string_format("%c%s", failure->kind == ERROR_INPUT ? 'I' : 'R', failure->message);
}

static bool fail_as(const char *text, Error *error) {
    error_set(error, text[0] == 'I' ? ERROR_INPUT : ERROR_RUN, "%s", text + 1);
    return false;
}

static bool wait_for(int fd, DataContext *data_context, const char *path, const char *what,
                     Error *error) {
    enum { POLL_MICROSECONDS = 20000 };
    while (flock(fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK && errno != EINTR)
            return fail_input(error, "cannot lock %s: %s", path, strerror(errno));
        data_report_progress(data_context, "waiting for another process to finish with", what, 0,
                             0);
        usleep(POLL_MICROSECONDS);
    }
    char left[sizeof error->message] = "";
    return pread(fd, left, sizeof left - 1, 0) <= 0 || fail_as(left, error);
}

static bool is_named(int fd, const char *path) {
    struct stat held, named;
    return fstat(fd, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}

bool lock_try(Lock *lock, const char *path) {
    const int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd < 0)
        return false;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0 || !is_named(fd, path)) {
        close(fd);
        return false;
    }
    *lock = (Lock){fd, .path = string_copy(path)};
    return true;
}

// The kernel drops a lock when its holder dies. One that lives removes the file, so a waiter may
// find that it has locked a file that is gone, and must try again.
static bool take_on_disk(Lock *lock, DataContext *data_context, const char *path, const char *what,
                         Error *error) {
    for (;;) {
        const int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (fd < 0)
            return fail_input(error, "cannot write %s: %s", path, strerror(errno));
        const bool ok = wait_for(fd, data_context, path, what, error);
        if (ok && is_named(fd, path)) {
            *lock = (Lock){fd, .path = string_copy(path)};
            return true;
        }
        close(fd);
        if (!ok)
            return false;
    }
}

// Its name, or NULL. The caller frees it.
static char *find_failure(const char *folder) {
    StringList names = {0};
    char *found = NULL;
    if (path_appears(folder))
        folder_list(folder, &names, &(Error){0});
    for (size_t i = 0; !found && i < names.count; i++)
        found = starts_with(names.items[i], FAILURE_PREFIX) ? string_copy(names.items[i]) : NULL;
    string_list_free(&names);
    return found;
}

typedef struct {
    const char *folder;
    LockedWork work;
    char *old_failure; // from before this process began to wait
    bool is_done;
} Waiter;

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

static bool take_on_bucket(Lock *lock, DataContext *data_context, const char *path, LockedWork work,
                           Error *error) {
    char *folder = string_format("%s.d", path); // a disk's lock may have been copied here
    Waiter waiter = {folder, work, find_failure(folder)};
    const LeaseRequest request = {folder, data_context->recipe->lease.seconds, data_context->notes,
                                  is_still_wanted, &waiter};
    *lock = (Lock){-1, lease_take(request, error), folder};
    if (lock->lease && waiter.old_failure)
        file_remove(folder, waiter.old_failure, &(Error){0});
    free(waiter.old_failure);
    if (lock->lease || waiter.is_done)
        return true;
    free(folder);
    *lock = (Lock){-1};
    return false;
}

bool lock_take(Lock *lock, DataContext *data_context, const char *path, LockedWork work,
               Error *error) {
    return path_is_on_bucket(path) ? take_on_bucket(lock, data_context, path, work, error)
                                   : take_on_disk(lock, data_context, path, work.what, error);
}

static void leave_failure(const char *folder, const char *text) {
    unsigned long long id = entropy_bits();
    char *path = string_format("%s/%s%016llx", folder, FAILURE_PREFIX, id);
    AtomicFile file;
    Error unused;
    if (atomic_file_open_in_place(&file, path, &unused))
        file_write_at(file.fd, path, 0, text, (int64_t)strlen(text), &unused);
    atomic_file_close(&file);
    free(path);
}

void lock_release(Lock *lock, const Error *failure) {
    char *text = failure ? failure_to_text(failure) : NULL;
    if (lock->fd >= 0) {
        // Only those who wait already can read a file that has no name.
        if (unlink(lock->path) == 0 && text)
            dprintf(lock->fd, "%s", text);
        close(lock->fd);
    } else if (lock->lease) {
        if (text)
            leave_failure(lock->path, text);
        lease_release(lock->lease);
        rmdir(lock->path);
    }
    free(text);
    free(lock->path);
}
