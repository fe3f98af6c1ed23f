#include "io/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/file.h"
#include "base/host.h"
#include "base/sha.h"
#include "base/text.h"

enum {
    MIN_ANNOUNCED_BYTES = 1 << 20,
    LOCK_MICROSECONDS = 50000,
    // Waiting for a lock fails if its holder downloads nothing for this many download timeouts.
    // That is longer than all of the holder's retries take.
    LOCK_TIMEOUTS = 240
};

typedef struct {
    HubClient *client;
    const RemoteFile *remote;
    const char *file;
    char *blob, *partial;
    int fd;
    int64_t downloaded; // bytes in the partial file
    Sha hash;           // the hash of those bytes, if the ETag is a SHA-256
    bool is_hashed, overran, write_failed;
    double noted_at, note_interval; // for the progress messages
    int64_t downloaded_when_noted;
    Error *error;
} Download;

static int64_t size_of(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : -1;
}

static const Notes *progress_notes(const Download *d) {
    return d->client->environment.shows_progress ? d->client->notes : NULL;
}

static void begin_progress(Download *d, int64_t downloaded) {
    d->noted_at = monotonic_seconds();
    d->note_interval = 2;
    d->downloaded_when_noted = downloaded;
}

static void update_progress(Download *d, int64_t downloaded) {
    const double now = monotonic_seconds(), size = (double)d->remote->size;
    if (now - d->noted_at < d->note_interval)
        return;
    const double rate = (double)(downloaded - d->downloaded_when_noted) / (now - d->noted_at);
    if (size < 0 || rate <= 0)
        note(progress_notes(d), "%s: %s so far", d->file, format_bytes((double)downloaded).text);
    else
        note(progress_notes(d), "%s: %s of %s at %s/s, %s left", d->file,
             format_bytes((double)downloaded).text, format_bytes(size).text,
             format_bytes(rate).text, format_duration((size - (double)downloaded) / rate).text);
    d->noted_at = now;
    d->note_interval = fmin(2 * d->note_interval, 30);
    d->downloaded_when_noted = downloaded;
}

// Appends received bytes to the partial file. It skips bytes that the file already has, which a
// server resends if it ignores the Range header.
static bool take_bytes(void *context, int64_t at, const char *bytes, int64_t count) {
    Download *d = context;
    const int64_t known = min_i64(d->downloaded - at, count);
    d->overran = d->remote->size >= 0 && at + count > d->remote->size;
    if (d->overran)
        return false;
    d->write_failed =
        !file_write_at(d->fd, d->partial, d->downloaded, bytes + known, count - known, d->error);
    if (d->write_failed)
        return false;
    if (d->is_hashed)
        sha_add(&d->hash, bytes + known, (size_t)(count - known));
    d->downloaded += count - known;
    update_progress(d, d->downloaded);
    return true;
}

static bool start_over(Download *d) {
    d->downloaded = 0;
    begin_progress(d, 0);
    d->hash = sha256_begin();
    d->overran = false;
    return ftruncate(d->fd, 0) == 0 ||
           fail_run(d->error, "cannot write %s: %s", d->partial, strerror(errno));
}

static bool hash_downloaded(const Download *d, Sha *hash) {
    enum { PIECE = 1 << 20 };
    char *piece = allocate(PIECE, 1);
    bool ok = true;
    for (int64_t at = 0; ok && at < d->downloaded; at += PIECE) {
        const int64_t count = min_i64(PIECE, d->downloaded - at);
        ok = file_read_at(d->fd, d->partial, at, piece, count, d->error);
        sha_add(hash, piece, (size_t)count);
        watchdog_keepalive(d->client->notes);
    }
    free(piece);
    return ok;
}

static bool open_partial(Download *d) {
    d->fd = open(d->partial, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    d->downloaded = d->fd < 0 ? -1 : lseek(d->fd, 0, SEEK_END);
    if (d->downloaded < 0)
        return fail_input(d->error, "cannot write %s: %s", d->partial, strerror(errno));
    if (d->remote->size >= 0 && d->downloaded > d->remote->size)
        return start_over(d);
    return !d->is_hashed || hash_downloaded(d, &d->hash);
}

// The check is skipped on file systems that report no size.
static bool check_disk_space(const Download *d) {
    struct statvfs disk;
    if (fstatvfs(d->fd, &disk) != 0 || !disk.f_blocks)
        return true;
    const double needed = (double)(d->remote->size - d->downloaded),
                 available = (double)disk.f_bfree * (double)disk.f_frsize;
    return needed <= available ||
           fail_run(
               d->error,
               "it needs %s more, and the disk of %s has %s free; free some space, or set HF_HOME",
               format_bytes(needed).text, d->client->environment.cache,
               format_bytes(available).text);
}

// Downloads until the file reaches its expected size, or would exceed it. Each attempt starts at
// the hub again, since the URL that the hub redirects to expires.
static bool receive(Download *d) {
    const int64_t size = d->remote->size;
    for (Backoff backoff = client_backoff(d->client); d->downloaded != size;) {
        const HttpSink sink = {d->downloaded, take_bytes, d};
        Reply reply = client_request(d->client, d->remote->commit, d->file, &sink);
        const bool ended = reply.end == REPLY_COMPLETE && reply_is_success(&reply);
        if (d->write_failed)
            return false;
        if (d->overran || d->downloaded == size || (ended && size < 0))
            return true;
        if (reply.last.status == 416 && d->downloaded) { // the server's file is shorter than ours
            d->overran = true;
            return true;
        }
        if (ended) {
            reply.end = REPLY_BROKEN;
            reply.problem = "the file was cut short";
        }
        if (d->downloaded > sink.first_byte)
            backoff = client_backoff(d->client);
        if (!client_retry(d->client, d->file, &reply, &backoff)) {
            client_set_error(d->client, &reply, d->error);
            return false;
        }
    }
    return true;
}

typedef struct {
    const char *problem; // the property that differs from the hub's metadata, or NULL
    Digest sha1;         // the file's SHA-1, if that is what differs
} Mismatch;

// A small file's ETag is its Git blob hash, but some mirrors give its plain SHA-1.
static bool verify_download(const Download *d, Mismatch *mismatch) {
    const char *etag = d->remote->etag;
    *mismatch = (Mismatch){0};
    if (d->overran) {
        mismatch->problem = "size";
    } else if (d->is_hashed && strcmp(sha_digest(d->hash).text, etag) != 0) {
        mismatch->problem = "SHA-256";
    } else if (is_sha1(etag)) {
        Sha git = sha1_begin_git_blob(d->downloaded), plain = sha1_begin();
        if (!hash_downloaded(d, &git) || !hash_downloaded(d, &plain))
            return false;
        if (strcmp(sha_digest(git).text, etag) != 0 && strcmp(sha_digest(plain).text, etag) != 0)
            *mismatch = (Mismatch){"SHA-1", sha_digest(plain)};
    }
    return true;
}

// After a mismatch the file is downloaded once more, as an earlier attempt may have corrupted it. A
// mirror's ETag may only look like a SHA-1, so a small file is kept if both downloads agree.
static bool receive_checked(Download *d) {
    Mismatch first, second;
    if (!receive(d) || !verify_download(d, &first))
        return false;
    if (!first.problem)
        return true;
    note(d->client->notes, "%s has the wrong %s; downloading it again", d->file, first.problem);
    if (!start_over(d) || !receive(d) || !verify_download(d, &second))
        return false;
    if (*second.sha1.text && strcmp(first.sha1.text, second.sha1.text) == 0)
        note(d->client->notes,
             "keeping %s, which was identical in two downloads, though it does not match its ETag",
             d->file);
    else if (second.problem)
        return start_over(d) &&
               fail_run(d->error, "in two downloads, its %s did not match the hub's metadata",
                        second.problem);
    return true;
}

static bool has_blob(const Download *d) {
    const int64_t size = size_of(d->blob);
    return size >= 0 && (d->remote->size < 0 || size == d->remote->size);
}

// Renames the partial file to the blob. If flock() does not work across hosts, another host may
// have just renamed the same file, which counts as success.
static bool commit_blob(const Download *d) {
    return (fsync(d->fd) == 0 &&
            (rename(d->partial, d->blob) == 0 || (errno == ENOENT && has_blob(d)))) ||
           fail_run(d->error, "cannot write %s: %s", d->blob, strerror(errno));
}

static bool fetch_blob(Download *d) {
    bool ok = open_partial(d) && check_disk_space(d);
    if (ok && d->remote->size >= MIN_ANNOUNCED_BYTES)
        note(progress_notes(d), "%s %s of %s (%s%s)", d->downloaded ? "resuming" : "downloading",
             d->file, d->client->name.repository,
             format_bytes((double)(d->remote->size - d->downloaded)).text,
             d->downloaded ? " more" : "");
    begin_progress(d, d->downloaded);
    ok = ok && receive_checked(d) && commit_blob(d);
    if (!ok && size_of(d->partial) == 0)
        unlink(d->partial);
    if (d->fd >= 0)
        close(d->fd);
    return ok;
}

// Waits for the blob's lock, and meanwhile reports the download progress of the process that holds
// it. Only rank 0's notes are printed, so a download by another rank would otherwise show no
// progress.
static bool wait_for_lock(Download *d, const ModelCache *cache, int *lock) {
    const double start = monotonic_seconds(),
                 timeout = LOCK_TIMEOUTS * d->client->environment.download_timeout;
    double moved = start;
    int64_t downloaded = -1;
    for (bool told = false; cache_try_lock(cache, d->remote->etag, lock, d->error);
         usleep(LOCK_MICROSECONDS)) {
        if (*lock >= 0)
            return true;
        const double now = monotonic_seconds();
        const int64_t before = downloaded;
        downloaded = cache_partial_bytes(cache, d->remote->etag);
        moved = downloaded == before ? moved : now;
        if (before < 0)
            begin_progress(d, downloaded);
        if (now - moved > timeout)
            return fail_run(d->error,
                            "another process holds %s/%s.lock, and has downloaded nothing for %s",
                            cache->locks, d->remote->etag, format_duration(timeout).text);
        if (!told && now - start > 1) {
            note(d->client->notes, "waiting for another process, which is downloading %s of %s",
                 d->file, d->client->name.repository);
            told = true;
        }
        update_progress(d, downloaded);
        watchdog_keepalive(d->client->notes);
    }
    return false;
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
    int lock = -1;
    const bool ok = wait_for_lock(&d, cache, &lock) &&
                    (path_exists(path) || has_blob(&d) || fetch_blob(&d)) &&
                    cache_link(cache, remote->etag, path, error);
    if (lock >= 0)
        close(lock);
    free(d.partial);
    free(d.blob);
    return ok;
}
