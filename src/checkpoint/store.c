#include "checkpoint/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/file.h"
#include "checkpoint/checkpoint.h"

// Twelve digits, so that names sort as steps do.
static const char PREFIX[] = "step-";
enum { DIGITS = 12 };

char *store_step_folder(const char *root, int64_t step) {
    return string_format("%s/%s%0*lld", root, PREFIX, DIGITS, (long long)step);
}

static bool has_manifest(const char *root, const char *name) {
    char *path = string_format("%s/%s/%s", root, name, CHECKPOINT_MANIFEST);
    const bool exists = path_exists(path);
    free(path);
    return exists;
}

static bool list_steps(const char *root, bool whole, IntegerList *steps, Error *error) {
    *steps = (IntegerList){0};
    StringList names = {0};
    if (path_exists(root) && !folder_list(root, &names, error))
        return false;
    steps->items = allocate(names.count, sizeof *steps->items);
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
            continue;
        const char *digits = name + strlen(PREFIX);
        if (strspn(digits, "0123456789") == DIGITS && !digits[DIGITS] &&
            has_manifest(root, name) == whole)
            steps->items[steps->count++] = strtoll(digits, NULL, 10);
    }
    string_list_free(&names);
    return true;
}

bool store_list(const char *root, IntegerList *steps, Error *error) {
    return list_steps(root, true, steps, error);
}

static int open_manifest(const char *root, int64_t step, int mode) {
    char *folder = store_step_folder(root, step),
         *path = string_format("%s/%s", folder, CHECKPOINT_MANIFEST);
    const int fd = open(path, mode | O_CLOEXEC);
    free(path);
    free(folder);
    return fd;
}

int store_hold(const char *root, int64_t step) {
    const int fd = open_manifest(root, step, O_RDONLY);
    if (fd >= 0)
        flock(fd, LOCK_SH);
    return fd;
}

// The manifest goes first: if this is interrupted, what is left no longer counts as a checkpoint.
static bool remove_step(const char *root, int64_t step, Error *error) {
    char *folder = store_step_folder(root, step);
    StringList names = {0};
    bool ok = file_remove(folder, CHECKPOINT_MANIFEST, error) && folder_list(folder, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        if (strncmp(names.items[i], "rank-", 5) == 0 || strstr(names.items[i], CHECKPOINT_MANIFEST))
            ok = file_remove(folder, names.items[i], error);
    }
    rmdir(folder); // stays if the user keeps files of their own in it
    string_list_free(&names);
    free(folder);
    return ok;
}

// One that is held is left for a later save to remove.
static bool remove_unless_held(const char *root, int64_t step, Error *error) {
    const int fd = open_manifest(root, step, O_RDWR); // as NFS needs for this kind of lock
    const bool held = fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    const bool ok = held || remove_step(root, step, error);
    if (fd >= 0)
        close(fd);
    return ok;
}

bool store_prune(const char *root, int64_t keep, Error *error) {
    IntegerList whole = {0}, partial = {0};
    bool ok = list_steps(root, true, &whole, error) && list_steps(root, false, &partial, error);
    for (size_t i = 0; ok && keep > 0 && i + (size_t)keep < whole.count; i++)
        ok = remove_unless_held(root, whole.items[i], error);
    for (size_t i = 0; ok && i < partial.count; i++)
        ok = remove_step(root, partial.items[i], error);
    free(whole.items);
    free(partial.items);
    return ok;
}

bool store_set_aside(const char *root, int64_t step, Error *error) {
    char *folder = store_step_folder(root, step), *aside = string_format("%s.damaged", folder);
    for (int copy = 2; path_exists(aside); copy++) {
        free(aside);
        aside = string_format("%s.damaged-%d", folder, copy);
    }
    const bool ok = rename(folder, aside) == 0 ||
                    fail_run(error, "cannot rename %s: %s", folder, strerror(errno));
    free(aside);
    free(folder);
    return ok;
}
