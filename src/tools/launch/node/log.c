#include "tools/launch/node/log.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/host.h"
#include "base/text.h"
#include "engine/comm/bootstrap/sockets.h"

enum { BACKLOG_BYTES = 1 << 20 };

LogSettings log_settings(const Recipe *recipe, const char *folder, const char *name) {
    return (LogSettings){recipe,
                         folder,
                         name,
                         .upload_seconds = 5,
                         .patience = 20,
                         .segment_bytes = 64 << 10,
                         .kept_segments = 500};
}

static ShortText time_as(const char *format) {
    ShortText now = {0};
    struct tm parts;
    strftime(now.text, sizeof now.text, format, gmtime_r(&(time_t){time(NULL)}, &parts));
    return now;
}

static void warn(NodeLog *log, const char *problem) {
    if (log->warned)
        return;
    log->warned = true;
    note(log->notes, "going on without this node's log for now: %s", problem);
}

static void hang_up(NodeLog *log) {
    close(log->socket);
    log->socket = -1;
}

// It must not hold the supervisor's output open, and it outlives a killed one to write the rest.
static void become_writer(const NodeLog *log, int socket) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fd != socket)
            close(fd);
    }
    log_writer_run(&log->settings, log->stem, socket);
    _exit(EXIT_SUCCESS);
}

// The name is new without a look at the folder, which may hang, or show an old listing.
void node_log_open(NodeLog *log, LogSettings settings, const Notes *notes) {
    unsigned short luck = 0;
    entropy_fill(&luck, sizeof luck);
    *log = (NodeLog){settings, notes,
                     string_format("%s/%s.%s-%04x", settings.folder, settings.name,
                                   time_as("%Y%m%dT%H%M%SZ").text, luck),
                     .heard = monotonic_seconds(), .backlog = allocate(BACKLOG_BYTES, 1)};
    int pair[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) == 0);
    log->socket = pair[0];
    log->writer = fork();
    if (log->writer == 0) {
        close(pair[0]);
        become_writer(log, pair[1]);
    }
    if (log->writer < 0) {
        hang_up(log);
        warn(log, "there is no room for a process to write it");
    }
    close(pair[1]);
}

static bool queue(NodeLog *log, const char *line) {
    char *text = string_format("%s %s\n", time_as("%Y-%m-%dT%H:%M:%SZ").text, line);
    const size_t size = strlen(text);
    const bool fits = log->waiting + size <= BACKLOG_BYTES;
    if (fits) {
        memcpy(log->backlog + log->waiting, text, size);
        log->waiting += size;
    }
    free(text);
    return fits;
}

static void send_backlog(NodeLog *log) {
    const ssize_t sent =
        log->waiting ? send(log->socket, log->backlog, log->waiting, MSG_NOSIGNAL) : 0;
    if (sent > 0)
        memmove(log->backlog, log->backlog + sent, log->waiting -= (size_t)sent);
    if (!log->lost_lines || log->waiting > BACKLOG_BYTES / 2)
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
    log->lost_lines += log->lost_lines || !queue(log, line);
}

// Returns whether the writer lives.
static bool hear_writer(NodeLog *log) {
    char news[2 * sizeof(Error)];
    ssize_t count;
    while ((count = recv(log->socket, news, sizeof news - 1, 0)) > 0) {
        news[count] = '\0';
        char *problem = news + strspn(news, "\n");
        problem[strcspn(problem, "\n")] = '\0';
        log->heard = monotonic_seconds();
        if (*problem)
            warn(log, problem);
    }
    return count < 0 && errno == EAGAIN;
}

static void warn_of_hang(NodeLog *log) {
    char *problem = string_format("%s has not taken a write for %g s", log->settings.folder,
                                  log->settings.patience);
    warn(log, problem);
    free(problem);
}

void node_log_tend(NodeLog *log) {
    if (log->socket < 0)
        return;
    send_backlog(log);
    if (!hear_writer(log)) {
        hang_up(log);
        warn(log, "the process that wrote it has ended");
    } else if (monotonic_seconds() - log->heard > log->settings.patience) {
        warn_of_hang(log);
    }
}

// Returns whether the writer has ended.
static bool see_writer_out(NodeLog *log) {
    hear_writer(log);
    const double deadline = log->heard + log->settings.patience;
    while (hear_writer(log)) {
        if (monotonic_seconds() > deadline)
            return false;
        send_backlog(log);
        if (!log->waiting)
            shutdown(log->socket, SHUT_WR);
        poll_until(&(struct pollfd){log->socket, log->waiting ? POLLIN | POLLOUT : POLLIN}, 1,
                   deadline);
    }
    return true;
}

void node_log_close(NodeLog *log) {
    if (log->socket >= 0) {
        if (see_writer_out(log)) {
            waitpid(log->writer, NULL, 0);
        } else {
            kill(log->writer, SIGKILL); // which it may never feel
            warn_of_hang(log);
        }
        hang_up(log);
    }
    free(log->backlog);
    free(log->stem);
    *log = (NodeLog){.socket = -1};
}
