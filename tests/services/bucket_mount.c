// Mounts a folder as a bucket that allows only what every bucket mount does well. Two mounts of one
// folder are two hosts: each has its own locks, caches and unfinished files.
//
// A file is written once, from start to end. Other hosts see it when it is closed, which a kill
// also does. Everything else is refused, and logged.
#define FUSE_USE_VERSION 31

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse3/fuse.h>
#include <getopt.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char USAGE[] =
    "usage: bucket_mount BACKING MOUNTPOINT [options]; it runs until it is unmounted or ended\n"
    "  --log FILE       gets a line for each forbidden operation\n"
    "  --journal FILE   gets a line for each change to the bucket\n"
    "  --cache SECONDS  how long this host remembers that a name exists, or does not\n"
    "  --no-rename      as Mountpoint for S3: no renames, and no writes after fsync\n"
    "  --faults FOLDER  a file there called close, read, list or stat that holds `COUNT TEXT`\n"
    "                   fails the next COUNT such operations on paths that have TEXT in them\n";

enum { MAX_FILES = 1024 };

typedef struct {
    char *path; // NULL if the place is free
    int fd;
    off_t size;
    bool is_upload, is_synced, is_closed;
} File;

typedef struct {
    int backing, log, journal;
    const char *faults;
    double cache_seconds;
    bool renames;
    File files[MAX_FILES];
} Bucket;

static Bucket *bucket(void) {
    return fuse_get_context()->private_data;
}

static File *file_of(const struct fuse_file_info *info) {
    return &bucket()->files[info->fh];
}

static const char *key_of(const char *path) {
    return path[1] ? path + 1 : ".";
}

static int forbid(const char *what, const char *path, int cause) {
    dprintf(bucket()->log, "%s: %s\n", what, path ? path : "a removed file");
    return -cause;
}

static int record(int result, const char *what, const char *path) {
    if (result != 0)
        return -errno;
    dprintf(bucket()->journal, "%s %s\n", what, path);
    return 0;
}

static bool is_to_fail(const char *operation, const char *path) {
    if (!bucket()->faults)
        return false;
    char name[PATH_MAX], order[256] = "", *text;
    snprintf(name, sizeof name, "%s/%s", bucket()->faults, operation);
    const int fd = open(name, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return false;
    const long count = pread(fd, order, sizeof order - 1, 0) > 0 ? strtol(order, &text, 10) : 0;
    order[strcspn(order, "\n")] = '\0';
    const bool fails = count > 0 && *text && strstr(path, text + 1);
    if (fails)
        dprintf(fd, "%ld%s\n", count - 1, text);
    close(fd);
    return fails;
}

static File *upload_at(const char *path) {
    for (File *file = bucket()->files; file < bucket()->files + MAX_FILES; file++) {
        if (file->path && file->is_upload && !file->is_closed && strcmp(file->path, path) == 0)
            return file;
    }
    return NULL;
}

static int add_file(const char *path, int fd, bool is_upload, struct fuse_file_info *info) {
    if (fd < 0)
        return -errno;
    for (info->fh = 0; info->fh < MAX_FILES; info->fh++) {
        if (!file_of(info)->path) {
            *file_of(info) = (File){strdup(path), fd, .is_upload = is_upload};
            return 0;
        }
    }
    close(fd);
    return -ENFILE;
}

// The first host to close a file of this name wins. An object does not need its folder to exist.
static int finish_upload(File *file) {
    file->is_closed = true;
    if (is_to_fail("close", file->path))
        return -EIO;
    for (char *slash = file->path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdirat(bucket()->backing, key_of(file->path), 0777);
        *slash = '/';
    }
    char own[64];
    snprintf(own, sizeof own, "/proc/self/fd/%d", file->fd);
    const int result =
        record(linkat(AT_FDCWD, own, bucket()->backing, key_of(file->path), AT_SYMLINK_FOLLOW),
               "put", file->path);
    return result == -EEXIST ? -ESTALE : result;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *info) {
    const File *file = info ? file_of(info) : upload_at(path);
    if (!file && is_to_fail("stat", path))
        return -EIO;
    const int result =
        file ? fstat(file->fd, status) : fstatat(bucket()->backing, key_of(path), status, 0);
    status->st_nlink = 1;
    return result == 0 ? 0 : -errno;
}

static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *info, enum fuse_readdir_flags flags) {
    if (!path || is_to_fail("list", path))
        return path ? -EIO : -ENOENT;
    const int fd = openat(bucket()->backing, key_of(path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder)
        return errno == ENOENT ? 0 : -errno; // no key starts so
    for (const struct dirent *entry; (entry = readdir(folder));)
        fill(buffer, entry->d_name, NULL, 0, 0);
    closedir(folder);
    return 0;
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *info) {
    if (info->flags & O_APPEND)
        return forbid("append", path, EPERM);
    return add_file(path, openat(bucket()->backing, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, mode),
                    true, info);
}

static int on_open(const char *path, struct fuse_file_info *info) {
    if ((info->flags & O_ACCMODE) != O_RDONLY)
        return forbid(info->flags & O_TRUNC ? "truncation" : "append or change", path, EPERM);
    if (upload_at(path))
        return forbid("read of an unfinished file", path, EPERM);
    return add_file(path, openat(bucket()->backing, key_of(path), O_RDONLY | O_CLOEXEC), false,
                    info);
}

static int on_read(const char *path, char *data, size_t size, off_t at,
                   struct fuse_file_info *info) {
    const File *file = file_of(info);
    struct stat status;
    if (file->is_upload)
        return forbid("read of an unfinished file", file->path, EPERM);
    if (is_to_fail("read", file->path))
        return -EIO;
    if (fstat(file->fd, &status) != 0 || status.st_nlink == 0)
        return -ESTALE; // an open file does not keep its object
    const ssize_t count = pread(file->fd, data, size, at);
    return count < 0 ? -errno : (int)count;
}

static int on_write(const char *path, const char *data, size_t size, off_t at,
                    struct fuse_file_info *info) {
    File *file = file_of(info);
    if (file->is_closed || (file->is_synced && !bucket()->renames))
        return forbid("append", file->path, EPERM);
    if (at != file->size)
        return forbid("write out of order", file->path, EINVAL);
    const ssize_t count = pwrite(file->fd, data, size, at);
    file->size += count > 0 ? count : 0;
    return count < 0 ? -errno : (int)count;
}

// As with streaming writes, this makes nothing visible or safe.
static int on_fsync(const char *path, int only_data, struct fuse_file_info *info) {
    file_of(info)->is_synced = true;
    return 0;
}

// A shell closes a duplicate descriptor before it writes, so an empty file is stored only on the
// last close.
static int on_flush(const char *path, struct fuse_file_info *info) {
    File *file = file_of(info);
    return file->is_upload && !file->is_closed && file->size ? finish_upload(file) : 0;
}

static int on_release(const char *path, struct fuse_file_info *info) {
    File *file = file_of(info);
    if (file->is_upload && !file->is_closed)
        finish_upload(file);
    close(file->fd);
    free(file->path);
    file->path = NULL;
    return 0;
}

static int on_unlink(const char *path) {
    File *file = upload_at(path);
    if (!file)
        return record(unlinkat(bucket()->backing, key_of(path), 0), "remove", path);
    file->is_closed = true;
    return file->size ? forbid("removal of an unfinished file", path, EPERM) : 0;
}

static int on_rename(const char *from, const char *to, unsigned flags) {
    const int backing = bucket()->backing;
    struct stat status;
    if (upload_at(from))
        return forbid("rename of an unfinished file", from, EPERM);
    if (fstatat(backing, key_of(from), &status, 0) == 0 && S_ISDIR(status.st_mode))
        return forbid("rename of a folder", from, ENOTSUP);
    if (!bucket()->renames || flags)
        return -ENOSYS;
    return record(renameat(backing, key_of(from), backing, key_of(to)), "move to", to);
}

static int on_mkdir(const char *path, mode_t mode) {
    return record(mkdirat(bucket()->backing, key_of(path), mode), "make", path);
}

static int on_rmdir(const char *path) {
    return record(unlinkat(bucket()->backing, key_of(path), AT_REMOVEDIR), "remove", path);
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *info) {
    return forbid("truncation", path, EPERM);
}

static int on_link(const char *from, const char *to) {
    return forbid("link", to, ENOTSUP);
}

static int on_fallocate(const char *path, int mode, off_t at, off_t size,
                        struct fuse_file_info *info) {
    return forbid("allocation", path, ENOTSUP);
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    config->entry_timeout = config->attr_timeout = config->negative_timeout =
        bucket()->cache_seconds;
    config->hard_remove = 1;
    return bucket();
}

// There are no lock operations, so the kernel handles locks, and only within this mount.
static const struct fuse_operations OPERATIONS = {
    .init = on_init,
    .getattr = on_getattr,
    .readdir = on_readdir,
    .create = on_create,
    .open = on_open,
    .read = on_read,
    .write = on_write,
    .fsync = on_fsync,
    .flush = on_flush,
    .release = on_release,
    .unlink = on_unlink,
    .rename = on_rename,
    .mkdir = on_mkdir,
    .rmdir = on_rmdir,
    .truncate = on_truncate,
    .link = on_link,
    .symlink = on_link,
    .fallocate = on_fallocate,
};

static int open_or_exit(const char *path, int flags) {
    const int fd = open(path, flags | O_CLOEXEC, 0666);
    if (fd < 0) {
        perror(path);
        exit(2);
    }
    return fd;
}

int main(int count, char **arguments) {
    static const struct option OPTIONS[] = {
        {"log", required_argument, NULL, 'l'},   {"journal", required_argument, NULL, 'j'},
        {"cache", required_argument, NULL, 'c'}, {"faults", required_argument, NULL, 'f'},
        {"no-rename", no_argument, NULL, 'n'},   {0}};
    static Bucket b = {.log = STDERR_FILENO, .journal = -1, .renames = true};
    int option;
    while ((option = getopt_long(count, arguments, "", OPTIONS, NULL)) != -1 && option != '?') {
        if (option == 'l' || option == 'j')
            *(option == 'l' ? &b.log : &b.journal) =
                open_or_exit(optarg, O_WRONLY | O_CREAT | O_APPEND);
        else if (option == 'c')
            b.cache_seconds = strtod(optarg, NULL);
        else if (option == 'f')
            b.faults = realpath(optarg, NULL);
        else
            b.renames = false;
    }
    if (option == '?' || count - optind != 2) {
        fputs(USAGE, stderr);
        return 2;
    }
    b.backing = open_or_exit(arguments[optind], O_RDONLY | O_DIRECTORY);
    // With a name of its own, its type is plain "fuse", as that of GKE's driver is.
    char *fuse[] = {arguments[0], "-f", "-s", "-ofsname=mock-bucket", arguments[optind + 1], NULL};
    return fuse_main(5, fuse, &OPERATIONS, &b);
}
