#include "io/data/permissions.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"

// Returns who besides the owner has `right` to `path`, where `right` is S_IROTH (read) or S_IXOTH
// (search a folder). The result is S_IRGRP | S_IROTH if all users have it, S_IRGRP if the members
// of `group` do, and otherwise 0.
static mode_t readers_of(const char *path, mode_t right, gid_t group) {
    struct stat s;
    if (stat(path, &s) != 0 || getxattr(path, "system.posix_acl_access", NULL, 0) > 0)
        return 0; // an ACL could deny anyone
    // Shifting a permission bit for other users left by 3 gives the same bit for the group.
    const bool for_group = s.st_mode & right << 3, for_others = s.st_mode & right;
    return for_group && for_others          ? S_IRGRP | S_IROTH
           : for_group && s.st_gid == group ? S_IRGRP
                                            : 0;
}

// An input's parent folders restrict access too, unless they are also parents of the new file.
static mode_t readers_of_input(const char *input, const char *folder, gid_t group) {
    char *path = path_absolute(input);
    mode_t readers = readers_of(path, S_IROTH, group);
    for (char *slash; readers && (slash = strrchr(path, '/')) && slash > path;) {
        *slash = '\0';
        const size_t size = (size_t)(slash - path);
        if (starts_with(folder, path) && (!folder[size] || folder[size] == '/'))
            break;
        readers &= readers_of(path, S_IXOTH, group);
    }
    free(path);
    return readers;
}

mode_t mode_like_inputs(StringList inputs, const char *folder) {
    struct stat s;
    const gid_t group = stat(folder, &s) == 0 && s.st_mode & S_ISGID ? s.st_gid : getegid();
    mode_t readers = S_IRGRP | S_IROTH;
    for (size_t i = 0; readers && i < inputs.count; i++)
        readers &= readers_of_input(inputs.items[i], folder, group);
    return PRIVATE_FILE | readers;
}

void restrict_like_weights(const char *folder, const char *weights) {
    StringList names = {0}, files = {0};
    if (!path_is_folder(weights))
        string_list_add(&files, weights);
    else if (folder_list(weights, &names, &(Error){0}))
        for (size_t i = 0; i < names.count; i++)
            string_list_take(&files, string_format("%s/%s", weights, names.items[i]));
    const mode_t readers = mode_like_inputs(files, folder),
                 denied = (readers & S_IRGRP ? 0 : S_IRWXG) | (readers & S_IROTH ? 0 : S_IRWXO);
    struct stat status;
    if (denied && stat(folder, &status) == 0)
        chmod(folder, status.st_mode & ALLPERMS & ~denied);
    string_list_free(&files);
    string_list_free(&names);
}

bool precreate_with_mode(const char *path, mode_t mode, Error *error) {
    if (path_is_on_bucket(path)) // the bucket's policy controls access
        return true;
    char *partial = string_format("%s" PARTIAL_SUFFIX, path);
    unlink(partial);
    const int fd = open(partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0)
        error_set(error, is_storage_fault(errno) ? ERROR_RUN : ERROR_INPUT, "cannot write %s: %s",
                  path, strerror(errno));
    else
        close(fd);
    free(partial);
    return fd >= 0;
}
