// The process that writes a node's log; see node_log.h.
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/backoff.h"
#include "base/file.h"
#include "base/host.h"
#include "engine/comm/bootstrap/sockets.h"
#include "tools/launch/node/log.h"

enum { ROOM = 256 << 10 };
static const double NEWS_SECONDS = 1, DISK_SECONDS = 0.1, LONGEST_PAUSE_SECONDS = 60;

typedef struct {
    const LogSettings *settings;
    const char *stem;
    bool in_segments;      // no file is written twice
    char *text;            // what is not yet in a file that is finished with
    int64_t size, written; // of that text
    int64_t segment;       // the current one, from 1
    int64_t tries, stored; // to write it, and which of them its file is from; 0 for none
    int64_t file_size;     // without segments
} Writer;

// A network file system shows other hosts a file as it was when last closed, and a bucket's mount
// uploads it then.
static bool write_to(const char *path, int flags, int64_t at, const char *text, int64_t size,
                     Error *error) {
    const int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | flags, 0666);
    if (fd < 0)
        return fail_run(error, "cannot write %s: %s", path, strerror(errno));
    const bool ok = file_write_at(fd, path, at, text, size, error);
    return close(fd) == 0 ? ok : fail_run(error, "cannot write %s: %s", path, strerror(errno));
}

// A segment that still grows has a new name each time. `version` is 0 for one that is full.
static char *segment_path(const Writer *w, int64_t segment, int64_t version) {
    return version ? string_format("%s.%06lld.%lld.log", w->stem, (long long)segment,
                                   (long long)version)
                   : string_format("%s.%06lld.log", w->stem, (long long)segment);
}

static void remove_segment(const Writer *w, int64_t segment, int64_t version) {
    char *path = segment_path(w, segment, version);
    unlink(path);
    free(path);
}

static void forget(Writer *w, int64_t bytes) {
    memmove(w->text, w->text + bytes, (size_t)(w->size -= bytes));
    w->written = 0;
}

static void begin_next_segment(Writer *w) {
    const int64_t kept = w->settings->kept_segments, oldest = w->segment++ - kept;
    forget(w, w->written);
    w->tries = 0;
    if (oldest > kept)
        remove_segment(w, oldest, 0);
}

// Up to the end of the last whole line, or of the one that fills a segment.
static int64_t bytes_to_write(const Writer *w) {
    const int64_t limit = w->in_segments ? w->settings->segment_bytes : w->size;
    const char *end =
        limit < w->size ? memchr(w->text + limit, '\n', (size_t)(w->size - limit)) : NULL;
    end = end ? end : memrchr(w->text, '\n', (size_t)w->size);
    return end ? end + 1 - w->text : 0;
}

static bool has_news(const Writer *w) {
    return bytes_to_write(w) > w->written;
}

static bool extend_file(Writer *w, int64_t size, Error *error) {
    char *path = string_format("%s.log", w->stem);
    const bool ok = write_to(path, 0, w->file_size, w->text, size, error);
    free(path);
    if (ok) {
        w->file_size += size;
        forget(w, size);
    }
    return ok;
}

// The shorter version goes only once the longer one is stored.
static bool store_segment(Writer *w, int64_t size, Error *error) {
    const bool is_full = size > w->settings->segment_bytes;
    const int64_t version = is_full ? 0 : ++w->tries;
    char *path = segment_path(w, w->segment, version);
    const bool ok = write_to(path, O_EXCL, 0, w->text, size, error);
    if (!ok)
        unlink(path); // a part of it may be there
    free(path);
    if (!ok)
        return false;
    if (w->stored)
        remove_segment(w, w->segment, w->stored);
    w->stored = version;
    w->written = size;
    if (is_full)
        begin_next_segment(w);
    return true;
}

static void tell(int socket, const char *problem) {
    char *line = string_format("%s\n", problem);
    send_at_once(socket, line, strlen(line));
    free(line);
}

static bool flush(Writer *w, int socket) {
    Error error;
    bool ok = path_is_folder(w->settings->folder) || folder_create(w->settings->folder, &error);
    while (ok && has_news(w)) {
        ok = (w->in_segments ? store_segment : extend_file)(w, bytes_to_write(w), &error);
        tell(socket, "");
    }
    if (!ok)
        tell(socket, error.message);
    return ok;
}

// Returns whether more may come.
static bool receive(Writer *w, int socket) {
    if (w->size == ROOM)
        return true;
    const ssize_t count = recv(socket, w->text + w->size, (size_t)(ROOM - w->size), 0);
    w->size += max_i64(count, 0);
    return count > 0 || (count < 0 && errno == EAGAIN);
}

void log_writer_run(const LogSettings *settings, const char *stem, int socket) {
    Writer w = {settings, stem, recipe_on_bucket(settings->recipe, settings->folder),
                allocate(ROOM, 1), .segment = 1};
    const double pause = w.in_segments ? settings->upload_seconds : DISK_SECONDS;
    const Backoff fresh = {pause, LONGEST_PAUSE_SECONDS};
    Backoff backoff = fresh;
    bool open = true, failing = false;
    for (double due = 0, told = 0; open;) {
        // With no room left it takes nothing, and the supervisor's backlog fills.
        struct pollfd line = {socket, w.size < ROOM ? POLLIN | POLLRDHUP : POLLRDHUP};
        poll_until(&line, 1, fmin(told + NEWS_SECONDS, has_news(&w) ? due : INFINITY));
        const bool closing = line.revents & (POLLRDHUP | POLLHUP);
        open = receive(&w, socket);
        if (has_news(&w) &&
            (closing || !open || monotonic_seconds() >= due || (w.size == ROOM && !failing))) {
            failing = !flush(&w, socket);
            open &= !(failing && closing);
            backoff = failing ? backoff : fresh;
            due = monotonic_seconds() + (failing ? backoff_next(&backoff) : pause);
        }
        if (monotonic_seconds() >= told + NEWS_SECONDS) {
            tell(socket, "");
            told = monotonic_seconds();
        }
    }
    free(w.text);
}
