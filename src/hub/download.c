#include "hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"
#include "base/host.h"
#include "base/text.h"
#include "hub/sha256.h"

enum { NOTE_SECONDS = 10, NOTEWORTHY_BYTES = 1 << 20, LOCK_MICROSECONDS = 20000 };

typedef struct {
    HubClient *client;
    const RemoteFile *remote;
    const char *file;
    char *blob, *partial;
    int fd;
    int64_t held; // bytes in the partial file, all of which are in the hash
    Sha256 hash;
    bool is_hashed, overran, write_failed;
    double noted; // when progress last was
    int64_t held_then;
    Error *error;
} Download;

static int64_t size_of(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : -1;
}

static const Notes *progress_notes(const Download *d) {
    return d->client->environment.shows_progress ? d->client->notes : NULL;
}

static void note_progress(Download *d, int64_t held) {
    const double now = monotonic_seconds();
    if (now - d->noted < NOTE_SECONDS)
        return;
    const int64_t size = d->remote->size;
    note(progress_notes(d), "%s: %s of %s, at %s/s", d->file, format_bytes((double)held).text,
         size < 0 ? "an unknown size" : format_bytes((double)size).text,
         format_bytes((double)max_i64(held - d->held_then, 0) / (now - d->noted)).text);
    d->noted = now;
    d->held_then = held;
}

static void account_for(Download *d, const char *bytes, int64_t count) {
    if (d->is_hashed)
        sha256_add(&d->hash, bytes, (size_t)count);
    d->held += count;
}

// A server that ignores Range sends again what is already here.
static bool take_bytes(void *context, int64_t at, const char *bytes, int64_t count) {
    Download *d = context;
    const int64_t known = min_i64(d->held - at, count);
    d->overran = d->remote->size >= 0 && at + count > d->remote->size;
    if (d->overran)
        return false;
    d->write_failed =
        !file_write_at(d->fd, d->partial, d->held, bytes + known, count - known, d->error);
    if (d->write_failed)
        return false;
    account_for(d, bytes + known, count - known);
    note_progress(d, d->held);
    return true;
}

static bool start_over(Download *d) {
    d->held = d->held_then = 0;
    d->hash = sha256_begin();
    d->overran = false;
    return ftruncate(d->fd, 0) == 0 ||
           fail_run(d->error, "cannot write %s: %s", d->partial, strerror(errno));
}

static bool open_partial(Download *d) {
    enum { PIECE = 1 << 20 };
    d->fd = open(d->partial, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (d->fd < 0)
        return fail_input(d->error, "cannot write %s: %s", d->partial, strerror(errno));
    const int64_t size = size_of(d->partial);
    if (d->remote->size >= 0 && size > d->remote->size)
        return start_over(d);
    char *piece = allocate(PIECE, 1);
    bool ok = true;
    while (ok && d->held < size) {
        const int64_t count = min_i64(PIECE, size - d->held);
        ok = file_read_at(d->fd, d->partial, d->held, piece, count, d->error);
        account_for(d, piece, count);
    }
    free(piece);
    return ok;
}

// Some file systems report no size at all.
static bool check_room(const Download *d) {
    struct statvfs disk;
    if (fstatvfs(d->fd, &disk) != 0 || !disk.f_blocks)
        return true;
    const double needed = (double)(d->remote->size - d->held),
                 room = (double)disk.f_bfree * (double)disk.f_frsize;
    return needed <= room ||
           fail_run(d->error,
                    "it needs %s more, and the disk of %s has %s free; make room, or set HF_HOME",
                    format_bytes(needed).text, d->client->environment.cache,
                    format_bytes(room).text);
}

// Until the file has its size, or would exceed it. Each try asks the hub anew, since the address
// that it redirects to expires.
static bool receive(Download *d) {
    const int64_t size = d->remote->size;
    for (int failures = 0; d->held != size;) {
        const Sink sink = {d->held, take_bytes, d};
        Reply reply = client_get(d->client, d->remote->commit, d->file, &sink);
        const bool ended = reply.end == REPLY_WHOLE && reply_is_good(&reply);
        if (d->write_failed)
            return false;
        if (d->overran || d->held == size || (ended && size < 0))
            return true;
        if (reply.last.status == 416 && d->held) { // the server's file is shorter than ours
            d->overran = true;
            return true;
        }
        if (ended) {
            reply.end = REPLY_BROKEN;
            reply.problem = "the file was cut short";
        }
        failures = d->held > sink.first_byte ? 1 : failures + 1;
        if (!client_back_off(d->client, d->file, &reply, failures)) {
            client_explain(d->client, &reply, d->error);
            return false;
        }
    }
    return true;
}

static const char *flaw_of(const Download *d) {
    if (d->overran)
        return "size";
    return d->is_hashed && strcmp(sha256_digest(d->hash).text, d->remote->etag) != 0 ? "SHA-256"
                                                                                     : NULL;
}

// The fault may lie in a part that was here before, so there is one fresh try.
static bool receive_checked(Download *d) {
    for (int tries = 1; receive(d); tries++) {
        const char *flaw = flaw_of(d);
        if (!flaw)
            return true;
        if (!start_over(d))
            return false;
        if (tries == 2)
            return fail_run(d->error, "twice it did not have the %s that the hub gave for it",
                            flaw);
        note(d->client->notes, "%s has the wrong %s; downloading it again", d->file, flaw);
    }
    return false;
}

static bool fetch_blob(Download *d) {
    bool ok = open_partial(d) && check_room(d);
    if (ok && d->remote->size >= NOTEWORTHY_BYTES)
        note(progress_notes(d), "%s %s of %s (%s%s)", d->held ? "resuming" : "downloading", d->file,
             d->client->name.repository, format_bytes((double)(d->remote->size - d->held)).text,
             d->held ? " more" : "");
    d->noted = monotonic_seconds();
    d->held_then = d->held;
    ok = ok && receive_checked(d) &&
         ((fsync(d->fd) == 0 && rename(d->partial, d->blob) == 0) ||
          fail_run(d->error, "cannot write %s: %s", d->blob, strerror(errno)));
    if (!ok && size_of(d->partial) == 0)
        unlink(d->partial);
    if (d->fd >= 0)
        close(d->fd);
    return ok;
}

// Only rank 0 is heard, so it reports on the download that it waits for.
static bool wait_for_lock(Download *d, const ModelCache *cache, int *lock) {
    const double start = d->noted = monotonic_seconds();
    d->held_then = max_i64(size_of(d->partial), 0);
    for (bool told = false; cache_try_lock(cache, d->remote->etag, lock, d->error);) {
        if (*lock >= 0)
            return true;
        if (!told && monotonic_seconds() - start > 1) {
            note(d->client->notes, "waiting for another process, which is downloading %s of %s",
                 d->file, d->client->name.repository);
            told = true;
        }
        const int64_t held = size_of(d->partial);
        if (held >= 0)
            note_progress(d, held);
        usleep(LOCK_MICROSECONDS);
    }
    return false;
}

static bool has_blob(const Download *d) {
    const int64_t size = size_of(d->blob);
    return size >= 0 && (d->remote->size < 0 || size == d->remote->size);
}

bool download_file(HubClient *client, const ModelCache *cache, const char *file,
                   const RemoteFile *remote, const char *path, Error *error) {
    Download d = {client,
                  remote,
                  file,
                  cache_blob(cache, remote->etag),
                  .fd = -1,
                  .hash = sha256_begin(),
                  .is_hashed = is_sha256(remote->etag),
                  .error = error};
    d.partial = string_format("%s.incomplete", d.blob);
    int lock;
    const bool ok = wait_for_lock(&d, cache, &lock) &&
                    (path_exists(path) || has_blob(&d) || fetch_blob(&d)) &&
                    cache_link(cache, remote->etag, path, error);
    if (lock >= 0)
        close(lock);
    free(d.partial);
    free(d.blob);
    return ok;
}
