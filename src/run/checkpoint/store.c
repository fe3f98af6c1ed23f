#include "run/checkpoint/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/file.h"
#include "base/text.h"
#include "io/storage/lock.h"
#include "run/checkpoint/distributed_checkpoint.h"

// Steps are padded to twelve digits, so that folder names sort in step order.
static const char PREFIX[] = "step-";
enum { DIGITS = 12 };

char *store_step_folder(const char *root, int64_t step) {
    return string_format("%s/%s%0*lld", root, PREFIX, DIGITS, (long long)step);
}

// On a bucket, a marker file pins a checkpoint. Its name is this prefix, its expiry time and a
// random number. A marker lasts a day, which is longer than a read or the clock skew between hosts,
// so markers are never renewed. If a reader crashes, the only cost is that one checkpoint is pruned
// up to a day late.
static const char HOLD_PREFIX[] = "hold-v1-";
enum { HOLD_SECONDS = 24 * 3600 };

// A step folder without a manifest gets pruned, so an I/O error must not be reported as a missing
// manifest. On a bucket this lists the folder, because looking up a single file may give an
// outdated, cached answer.
static bool find_manifest(const char *root, int64_t step, bool *found, Error *error) {
    char *folder = store_step_folder(root, step),
         *path = string_format("%s/%s", folder, CHECKPOINT_MANIFEST);
    const bool ok = path_is_on_bucket(root) ? path_find_listed(path, found, error)
                                            : path_find(path, found, error);
    free(path);
    free(folder);
    return ok;
}

// `partial` gets the steps that have no manifest. The caller frees the items of both lists.
static bool list_steps(const char *root, IntegerList *complete, IntegerList *partial,
                       Error *error) {
    StringList names = {0};
    bool found;
    bool ok = path_find(root, &found, error) && (!found || folder_list(root, &names, error));
    *complete = (IntegerList){.items = allocate(names.count, sizeof *complete->items)};
    *partial = (IntegerList){.items = allocate(names.count, sizeof *partial->items)};
    for (size_t i = 0; ok && i < names.count; i++) {
        const char *name = names.items[i];
        if (!starts_with(name, PREFIX))
            continue;
        const char *digits = name + strlen(PREFIX);
        if (strspn(digits, "0123456789") != DIGITS || digits[DIGITS])
            continue;
        const int64_t step = strtoll(digits, NULL, 10);
        ok = find_manifest(root, step, &found, error);
        IntegerList *list = found ? complete : partial;
        list->items[list->count++] = step;
    }
    string_list_free(&names);
    return ok;
}

bool store_list(const char *root, IntegerList *steps, Error *error) {
    IntegerList partial;
    const bool ok = list_steps(root, steps, &partial, error);
    free(partial.items);
    return ok;
}

static int open_manifest(const char *folder, int mode) {
    char *path = string_format("%s/%s", folder, CHECKPOINT_MANIFEST);
    const int fd = open(path, mode | O_CLOEXEC);
    free(path);
    return fd;
}

static char *write_marker(const char *folder) {
    char *path = string_format("%s/%s%lld-%016llx", folder, HOLD_PREFIX,
                               (long long)time(NULL) + HOLD_SECONDS, entropy_bits());
    file_replace(path, "\n", &(Error){0});
    return path;
}

CheckpointPin store_pin(const char *root, int64_t step, bool is_leader) {
    char *folder = store_step_folder(root, step);
    CheckpointPin pin = {0};
    if (path_is_on_bucket(root))
        pin.marker = is_leader ? write_marker(folder) : NULL;
    else if ((pin.is_locked = (pin.fd = open_manifest(folder, O_RDONLY)) >= 0))
        flock(pin.fd, LOCK_SH);
    free(folder);
    return pin;
}

void store_unpin(CheckpointPin *pin) {
    if (pin->is_locked)
        close(pin->fd);
    if (pin->marker)
        unlink(pin->marker);
    free(pin->marker);
    *pin = (CheckpointPin){0};
}

static bool has_live_marker(const StringList *names) {
    bool found = false;
    for (size_t i = 0; i < names->count; i++)
        found |= starts_with(names->items[i], HOLD_PREFIX) &&
                 strtoll(names->items[i] + strlen(HOLD_PREFIX), NULL, 10) > time(NULL);
    return found;
}

// The manifest is removed first, so that an interruption leaves nothing that counts as a
// checkpoint.
static bool remove_files(const char *folder, const StringList *names, Lease *lease, Error *error) {
    bool ok = lease_check(lease, error) && file_remove(folder, CHECKPOINT_MANIFEST, error);
    for (size_t i = 0; ok && i < names->count; i++) {
        const char *name = names->items[i];
        if (starts_with(name, RANK_FILE_PREFIX) || starts_with(name, HOLD_PREFIX) ||
            strstr(name, CHECKPOINT_MANIFEST))
            ok = lease_check(lease, error) && file_remove(folder, name, error);
    }
    if (ok)
        rmdir(folder); // fails, harmlessly, if the user keeps other files there
    return ok;
}

// Removes a step's folder, unless store_pin() protects it. In that case this still returns true,
// and the pruning after a later save tries again.
static bool remove_step(const char *root, int64_t step, bool is_complete, Lease *lease,
                        Error *error) {
    char *folder = store_step_folder(root, step);
    // On NFS an exclusive lock needs the file to be open for writing.
    const int fd = is_complete && !path_is_on_bucket(root) ? open_manifest(folder, O_RDWR) : -1;
    const bool is_locked = fd >= 0 && file_lock_try(fd, NULL) == LOCK_BUSY;
    StringList names = {0};
    const bool ok =
        is_locked ||
        (folder_list(folder, &names, error) &&
         ((is_complete && has_live_marker(&names)) || remove_files(folder, &names, lease, error)));
    if (fd >= 0)
        close(fd);
    string_list_free(&names);
    free(folder);
    return ok;
}

bool store_prune(const char *root, Retention keep, Lease *lease, Error *error) {
    IntegerList complete, partial;
    bool ok = list_steps(root, &complete, &partial, error);
    size_t wanted = 0;
    for (size_t i = 0; ok && i < complete.count; i++) {
        if (complete.items[i] == keep.unwanted)
            ok = remove_step(root, keep.unwanted, true, lease, error);
        else
            complete.items[wanted++] = complete.items[i];
    }
    complete.count = wanted;
    for (size_t i = 0; ok && keep.newest > 0 && i + (size_t)keep.newest < complete.count; i++)
        ok = complete.items[i] == keep.best ||
             remove_step(root, complete.items[i], true, lease, error);
    for (size_t i = 0; ok && i < partial.count; i++)
        ok = remove_step(root, partial.items[i], false, lease, error);
    free(complete.items);
    free(partial.items);
    return ok;
}

bool store_remove_oldest(const char *root, int64_t best, Lease *lease) {
    IntegerList steps;
    Error error;
    // remove_step() leaves a pinned checkpoint in place, and the loop then tries the next oldest.
    bool still_exists = true;
    const bool listed = store_list(root, &steps, &error);
    for (size_t i = 0; listed && still_exists && steps.count > 1 && i < steps.count; i++) {
        if (steps.items[i] != best && !(remove_step(root, steps.items[i], true, lease, &error) &&
                                        find_manifest(root, steps.items[i], &still_exists, &error)))
            break;
    }
    free(steps.items);
    return !still_exists;
}

// The manifest is moved last. If this is interrupted, the next job then finds the checkpoint
// damaged again, and moves the remaining files instead of pruning them.
static bool move_files(const char *folder, const char *destination, Lease *lease, Error *error) {
    StringList names = {0};
    bool ok = folder_list(folder, &names, error) && folder_create(destination, error);
    for (int pass = 0; pass < 2; pass++) {
        const bool moves_manifest = pass == 1;
        for (size_t i = 0; ok && i < names.count; i++) {
            char *from = string_format("%s/%s", folder, names.items[i]),
                 *to = string_format("%s/%s", destination, names.items[i]);
            if ((strcmp(names.items[i], CHECKPOINT_MANIFEST) == 0) == moves_manifest &&
                !path_is_folder(from))
                ok = lease_check(lease, error) && file_move(from, to, error);
            free(to);
            free(from);
        }
    }
    if (ok)
        rmdir(folder);
    string_list_free(&names);
    return ok;
}

bool store_quarantine(const char *root, int64_t step, bool on_bucket, Lease *lease, Error *error) {
    char *folder = store_step_folder(root, step),
         *destination = string_format("%s.damaged", folder);
    for (int copy = 2; path_exists_uncached(destination); copy++) {
        free(destination);
        destination = string_format("%s.damaged-%d", folder, copy);
    }
    const bool ok =
        lease_check(lease, error) &&
        (on_bucket ? move_files(folder, destination, lease, error)
                   : rename(folder, destination) == 0 ||
                         fail_run(error, "cannot rename %s: %s", folder, strerror(errno)));
    free(destination);
    free(folder);
    return ok;
}

bool store_quarantine_lost(const char *root, int64_t saved, bool on_bucket, Lease *lease,
                           Error *error) {
    IntegerList complete, partial;
    bool ok = list_steps(root, &complete, &partial, error);
    const int64_t newest = complete.count ? complete.items[complete.count - 1] : 0;
    for (size_t i = 0; ok && i < partial.count; i++) {
        if (partial.items[i] > newest && partial.items[i] <= saved)
            ok = store_quarantine(root, partial.items[i], on_bucket, lease, error);
    }
    free(complete.items);
    free(partial.items);
    return ok;
}
