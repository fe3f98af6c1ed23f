#include "tools/launch/node/log.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/backoff.h"
#include "base/entropy.h"
#include "base/file.h"
#include "base/host.h"
#include "base/text.h"
#include "engine/comm/bootstrap/sockets.h"
#include "io/storage/segments.h"

enum { BACKLOG_BYTES = 1 << 20, WRITER_BUFFER_BYTES = 256 << 10 };
static const double HEARTBEAT_SECONDS = 1, DISK_WRITE_SECONDS = 0.1, MAX_RETRY_SECONDS = 60;

// The state of the writer process.
typedef struct {
    const LogSettings *settings;
    const char *stem;
    int socket;
    char *text;            // the lines not yet appended to the file, or not yet in a full segment
    int64_t size, written; // bytes in `text`; bytes of it already in the current segment
    int64_t file_size;     // on a disk, the size of the log file
    bool on_bucket;
    // Used only on a bucket. Segments was designed for ranges of training steps, and this log
    // passes the segment's number where it expects a step.
    Segments segments;
    int64_t number; // the current segment's number, counted from 1
} NodeLogWriter;

// Removes the first `bytes` bytes from the buffer, once they are stored for good.
static void consume(NodeLogWriter *w, int64_t bytes) {
    memmove(w->text, w->text + bytes, (size_t)(w->size -= bytes));
    w->written = 0;
}

// Returns how many bytes of `text` the next write should cover. Only complete lines are written. On
// a bucket, the write ends with the line that makes the segment full.
static int64_t bytes_to_write(const NodeLogWriter *w) {
    const int64_t limit = w->on_bucket ? w->settings->segment_bytes : w->size;
    const char *end =
        limit < w->size ? memchr(w->text + limit, '\n', (size_t)(w->size - limit)) : NULL;
    end = end ? end : memrchr(w->text, '\n', (size_t)w->size);
    return end ? end + 1 - w->text : 0;
}

static bool has_unwritten_lines(const NodeLogWriter *w) {
    return bytes_to_write(w) > w->written;
}

// The file is closed after each write, because only then does NFS show the lines to other hosts.
static bool append_to_file(NodeLogWriter *w, int64_t size, Error *error) {
    char *path = string_format("%s.log", w->stem);
    const int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    bool ok = fd >= 0 && file_write_at(fd, path, w->file_size, w->text, size, error);
    if (fd < 0 || close(fd) != 0)
        ok = fail_run(error, "cannot write %s: %s", path, strerror(errno));
    free(path);
    if (ok) {
        w->file_size += size;
        consume(w, size);
    }
    return ok;
}

// An object on a bucket cannot be appended to, so a segment that is not yet full is rewritten under
// a new name each time it grows. That name is STEM.NUMBER.VERSION.log, and a full segment's name is
// STEM.NUMBER.log.
static char *log_segment_path(const Segments *segments, const Segment *segment) {
    const char *stem = segments->format->prefix;
    const long long number = segment->first, version = segment->serial;
    return segment->last == OPEN_END ? string_format("%s.%06lld.%lld.log", stem, number, version)
                                     : string_format("%s.%06lld.log", stem, number);
}

// Writes the first `size` bytes of the buffer as a new version of the current segment, and then
// removes the previous version. If the segment is now full, the next write starts a new one.
static bool store_segment(NodeLogWriter *w, int64_t size, Error *error) {
    Segments *segments = &w->segments;
    const bool is_full = size > w->settings->segment_bytes;
    const Segment next = {segments->next_serial, w->number, is_full ? w->number : OPEN_END};
    if (!segments_add(segments, &(Bytes){w->text, (size_t)size}, next.first, next.last, error)) {
        char *path = segment_path(segments, &next);
        unlink(path); // a part of the file may have been written
        free(path);
        return false;
    }
    w->written = size;
    if (is_full) {
        // Keep the first `kept` and the latest `kept` full segments. `expired` is the number of the
        // segment that is no longer among the latest.
        const int64_t kept = w->settings->kept_segments, expired = w->number++ - kept;
        for (size_t i = 0; expired > kept && i < segments->count; i++) {
            if (segments->items[i].first == expired)
                segments->items[i].replaced_from = expired; // marks it for removal below
        }
        consume(w, size);
        segments->next_serial = 1;
    }
    segments_remove_replaced(segments, 0);
    return true;
}

// Tells the supervisor that the writer is not hung. A heartbeat is one line, which is either empty
// or says why the log cannot be written.
static void send_heartbeat(const NodeLogWriter *w, const char *problem) {
    char *line = string_format("%s\n", problem);
    send_nonblocking(w->socket, line, strlen(line));
    free(line);
}

static bool flush(NodeLogWriter *w) {
    Error error;
    bool ok = path_is_folder(w->settings->folder) || folder_create(w->settings->folder, &error);
    while (ok && has_unwritten_lines(w)) {
        ok = (w->on_bucket ? store_segment : append_to_file)(w, bytes_to_write(w), &error);
        send_heartbeat(w, "");
    }
    if (!ok)
        send_heartbeat(w, error.message);
    return ok;
}

// Reads lines from the supervisor into the buffer. Returns false once the supervisor has closed the
// socket.
static bool receive(NodeLogWriter *w) {
    if (w->size == WRITER_BUFFER_BYTES)
        return true;
    const ssize_t count =
        recv(w->socket, w->text + w->size, (size_t)(WRITER_BUFFER_BYTES - w->size), 0);
    w->size += max_i64(count, 0);
    return count > 0 || (count < 0 && errno == EAGAIN);
}

static void write_until_closed(NodeLogWriter *w) {
    const double interval = w->on_bucket ? w->settings->upload_seconds : DISK_WRITE_SECONDS;
    const Backoff initial = {interval, MAX_RETRY_SECONDS};
    Backoff backoff = initial;
    bool open = true, failing = false;
    for (double write_due = 0, heartbeat_due = 0; open;) {
        // While the buffer is full the writer receives nothing, and the supervisor's backlog grows.
        struct pollfd socket = {w->socket,
                                w->size < WRITER_BUFFER_BYTES ? POLLIN | POLLRDHUP : POLLRDHUP};
        poll_until(&socket, 1, fmin(heartbeat_due, has_unwritten_lines(w) ? write_due : INFINITY));
        const bool closing = socket.revents & (POLLRDHUP | POLLHUP);
        open = receive(w);
        const bool is_urgent = closing || !open || (w->size == WRITER_BUFFER_BYTES && !failing);
        if (has_unwritten_lines(w) && (is_urgent || monotonic_seconds() >= write_due)) {
            failing = !flush(w);
            // If the supervisor is exiting, give up after one failed write.
            open &= !(failing && closing);
            backoff = failing ? backoff : initial;
            write_due = monotonic_seconds() + (failing ? backoff_next(&backoff) : interval);
        }
        if (monotonic_seconds() >= heartbeat_due) {
            send_heartbeat(w, "");
            heartbeat_due = monotonic_seconds() + HEARTBEAT_SECONDS;
        }
    }
}

// The writer closes the standard streams, so that it does not hold the supervisor's output pipe
// open. It blocks all signals, so that it can finish the log after the supervisor is killed.
static _Noreturn void run_writer(const LogSettings *settings, const char *stem, int socket) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fd != socket)
            close(fd);
    }
    const LogFormat format = {.prefix = stem};
    NodeLogWriter writer = {settings,
                            stem,
                            socket,
                            allocate(WRITER_BUFFER_BYTES, 1),
                            .on_bucket = recipe_on_bucket(settings->recipe, settings->folder),
                            .segments = {&format, string_copy(settings->folder), .next_serial = 1,
                                         .path_of = log_segment_path},
                            .number = 1};
    write_until_closed(&writer);
    _exit(EXIT_SUCCESS);
}

// The rest of this file runs in the supervisor.

LogSettings log_settings(const Recipe *recipe, const char *folder, const char *name) {
    return (LogSettings){recipe,
                         folder,
                         name,
                         .upload_seconds = 5,
                         .hang_seconds = 20,
                         .segment_bytes = 64 << 10,
                         .kept_segments = 500};
}

// Returns the current UTC time in ISO 8601's basic format, which has no colons and so suits a file
// name.
static ShortText compact_date_now(void) {
    ShortText now = {0};
    struct tm parts;
    strftime(now.text, sizeof now.text, "%Y%m%dT%H%M%SZ", gmtime_r(&(time_t){time(NULL)}, &parts));
    return now;
}

static void warn(NodeLog *log, const char *problem) {
    if (log->warned)
        return;
    log->warned = true;
    note(log->notes, "continuing without this node's log for now: %s", problem);
}

static void disconnect(NodeLog *log) {
    close(log->socket);
    log->socket = -1;
}

// The time and a random ID make the log's name unique. Looking for an unused name in the folder
// would be unsafe, because a listing may hang or be out of date.
void node_log_open(NodeLog *log, LogSettings settings, const Notes *notes) {
    unsigned short id = 0;
    entropy_fill(&id, sizeof id);
    *log = (NodeLog){
        settings, notes,
        string_format("%s/%s.%s-%04x", settings.folder, settings.name, compact_date_now().text, id),
        .last_heartbeat = monotonic_seconds()};
    int pair[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) == 0);
    log->socket = pair[0];
    log->writer = fork();
    if (log->writer == 0) {
        close(pair[0]);
        run_writer(&log->settings, log->stem, pair[1]);
    }
    if (log->writer < 0) {
        disconnect(log);
        warn(log, "cannot start a process to write it");
    }
    close(pair[1]);
}

static bool queue(NodeLog *log, const char *line) {
    char *text = string_format("%s %s\n", date_now().text, line);
    const size_t size = strlen(text);
    const bool fits = log->backlog.size + size <= BACKLOG_BYTES;
    if (fits)
        bytes_append(&log->backlog, text, size);
    free(text);
    return fits;
}

static void send_backlog(NodeLog *log) {
    const ssize_t sent = log->backlog.size
                             ? send(log->socket, log->backlog.data, log->backlog.size, MSG_NOSIGNAL)
                             : 0;
    if (sent > 0)
        bytes_drop(&log->backlog, (size_t)sent);
    // If lines were dropped, record how many, once at least half of the backlog is free again.
    if (!log->lost_lines || log->backlog.size > BACKLOG_BYTES / 2)
        return;
    char *gap = string_format("note: this log could not keep up, and lacks %lld lines here",
                              (long long)log->lost_lines);
    queue(log, gap);
    free(gap);
    log->lost_lines = 0;
}

void node_log_add(NodeLog *log, const char *line) {
    if (log->socket < 0)
        return;
    send_backlog(log);
    // Once a line has been dropped, later lines are dropped too until send_backlog() has recorded
    // the gap. The log then has one marked gap instead of many scattered ones.
    log->lost_lines += log->lost_lines || !queue(log, line);
}

// Reads the writer's heartbeats, and warns of any problem that they report. Returns whether the
// writer is still running.
static bool receive_heartbeats(NodeLog *log) {
    char lines[2 * sizeof(Error)];
    ssize_t count;
    while ((count = recv(log->socket, lines, sizeof lines - 1, 0)) > 0) {
        lines[count] = '\0';
        char *problem = lines + strspn(lines, "\n");
        problem[strcspn(problem, "\n")] = '\0';
        log->last_heartbeat = monotonic_seconds();
        if (*problem)
            warn(log, problem);
    }
    return count < 0 && errno == EAGAIN;
}

static void warn_of_hang(NodeLog *log) {
    char *problem = string_format("%s has not completed a write for %g s", log->settings.folder,
                                  log->settings.hang_seconds);
    warn(log, problem);
    free(problem);
}

void node_log_poll(NodeLog *log) {
    if (log->socket < 0)
        return;
    send_backlog(log);
    if (!receive_heartbeats(log)) {
        disconnect(log);
        warn(log, "the process that wrote it has ended");
    } else if (monotonic_seconds() - log->last_heartbeat > log->settings.hang_seconds) {
        warn_of_hang(log);
    }
}

// Sends the rest of the backlog, and waits for the writer to exit. Returns false if it has not
// exited within `hang_seconds`.
static bool wait_for_writer(NodeLog *log) {
    receive_heartbeats(log);
    const double deadline = log->last_heartbeat + log->settings.hang_seconds;
    while (receive_heartbeats(log)) {
        if (monotonic_seconds() > deadline)
            return false;
        send_backlog(log);
        if (!log->backlog.size)
            shutdown(log->socket, SHUT_WR);
        poll_until(&(struct pollfd){log->socket, log->backlog.size ? POLLIN | POLLOUT : POLLIN}, 1,
                   deadline);
    }
    return true;
}

void node_log_close(NodeLog *log) {
    if (log->socket >= 0) {
        if (wait_for_writer(log)) {
            waitpid(log->writer, NULL, 0);
        } else {
            kill(log->writer, SIGKILL); // takes effect only once the hung mount responds
            warn_of_hang(log);
        }
        disconnect(log);
    }
    bytes_free(&log->backlog);
    free(log->stem);
    *log = (NodeLog){.socket = -1};
}
