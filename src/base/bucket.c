#include "base/bucket.h"

#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

static bool is_bucket(const struct mntent *mount) {
    static const char *const DRIVERS[] = {"gcsfuse", "s3fs", "mountpoint-s3", "rclone", "blobfuse"};
    for (size_t i = 0; strncmp(mount->mnt_type, "fuse", 4) == 0 && i < COUNT_OF(DRIVERS); i++) {
        if (strstr(mount->mnt_type, DRIVERS[i]) || strstr(mount->mnt_fsname, DRIVERS[i]))
            return true;
    }
    return false;
}

bool path_is_on_bucket(const char *path) {
    FILE *mounts = setmntent("/proc/self/mounts", "re");
    if (!mounts)
        return false;
    char *whole = path_absolute(path), line[8192];
    size_t longest = 0;
    bool found = false;
    for (struct mntent mount; getmntent_r(mounts, &mount, line, sizeof line);) {
        const size_t length = strlen(mount.mnt_dir);
        if (length >= longest && strncmp(whole, mount.mnt_dir, length) == 0 &&
            (length == 1 || whole[length] == '/' || !whole[length])) {
            longest = length;
            found = is_bucket(&mount);
        }
    }
    free(whole);
    endmntent(mounts);
    return found;
}
