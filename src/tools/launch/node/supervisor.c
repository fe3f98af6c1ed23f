#include "tools/launch/node/supervisor.h"

#include <fcntl.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/host.h"
#include "base/text.h"
#include "engine/comm/bootstrap/sockets.h"
#include "tools/launch/node/lines.h"

// A process stuck on a hung mount or GPU survives even SIGKILL, so the wait after the kill also has
// a time limit.
static const double POLL_SECONDS = 0.05, KILL_WAIT_SECONDS = 10;

// When a rank fails, the ranks that are connected to it notice, print an error and exit by
// themselves. The supervisor allows this fraction of `failure_grace` for that. It then sends the
// stop signal, because a rank that is still waiting at the rendezvous would not notice the failure.
static const double SELF_EXIT_FRACTION = 1.0 / 15;

typedef struct Supervisor Supervisor;

typedef struct {
    Supervisor *supervisor;
    const ChildSpec *child;
    pid_t id; // 0 unless the child is running
    LineReader reader;
    char *last_error; // the last error message that the child printed
} ChildState;

struct Supervisor {
    const SupervisorConfig *config;
    ChildState *children;
    size_t alive;
    StringList secrets;
    NodeLog log;
    bool asked_to_stop;  // the supervisor has received a stop signal
    bool told_survivors; // a child failed, and the other children have been sent the stop signal
    bool killed;         // the remaining children have been sent the kill signal
    double tell_survivors_at; // when the children that survive a failure get the stop signal
    double deadline;          // when the remaining children are killed
    int status;
    bool status_is_final; // no later exit can change the status
    const ChildState *failed_child;
    char failure[256];
};

void stop_signals(sigset_t *signals) {
    struct sigaction hang_up;
    sigemptyset(signals);
    sigaddset(signals, SIGTERM);
    sigaddset(signals, SIGINT);
    sigaddset(signals, SIGUSR1);
    // Under nohup, SIGHUP is ignored, and it must stay ignored.
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN)
        sigaddset(signals, SIGHUP);
}

void catch_stop_signals(void (*handler)(int)) {
    sigset_t signals;
    stop_signals(&signals);
    for (int number = 1; number < SIGRTMIN; number++) {
        if (sigismember(&signals, number))
            sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART},
                      NULL);
    }
}

static bool is_stop_signal(int number) {
    return number == SIGTERM || number == SIGINT || number == SIGUSR1 || number == SIGHUP;
}

static PRINTF_LIKE(2) void log_line(Supervisor *s, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = string_vformat(format, arguments);
    va_end(arguments);
    char *line = secrets_mask(&s->secrets, text);
    s->config->output->write(s->config->output->context, line);
    node_log_add(&s->log, line);
    free(line);
    free(text);
}

static void log_note(void *supervisor, const char *message) {
    log_line(supervisor, "note: %s", message);
}

static void forward_line(void *context, const char *line) {
    ChildState *c = context;
    if (c->child->is_rank_zero)
        log_line(c->supervisor, "%s", line);
    else
        log_line(c->supervisor, "[%s] %s", c->child->name, line);
    // Moxie's error messages begin with one of these prefixes.
    if (starts_with(line, "moxie:") || starts_with(line, "moxie,")) {
        free(c->last_error);
        c->last_error = string_copy(line);
    }
}

// Sends the signal to the process group of each running child.
static void signal_all(const Supervisor *s, int number) {
    for (const ChildState *c = s->children; c < s->children + s->config->count; c++) {
        if (c->id > 0)
            kill(-c->id, number);
    }
}

static void limit_deadline(Supervisor *s, double seconds) {
    s->deadline = fmin(s->deadline, monotonic_seconds() + seconds);
}

static void record_failure(Supervisor *s, const ChildState *c, int status, const char *what) {
    s->status = status;
    s->failed_child = c;
    // A rank also exits with status 1 when it loses a peer, and the peer that caused the failure
    // may be reaped later. Status 1 is therefore provisional: it is replaced if another child turns
    // out to have been killed by a signal.
    s->status_is_final = status != EXIT_FAILURE;
    snprintf(s->failure, sizeof s->failure, "%s %s", c->child->name, what);
    s->tell_survivors_at = fmin(
        s->tell_survivors_at, monotonic_seconds() + SELF_EXIT_FRACTION * s->config->failure_grace);
    limit_deadline(s, s->config->failure_grace);
}

// Updates the node's exit status after a child has ended. `code` is a signal number if `signaled`,
// and otherwise the child's exit status.
static void handle_exit(Supervisor *s, const ChildState *c, bool signaled, int code) {
    char what[128];
    // A rank that handles a stop signal exits with 128 plus the signal's number. A rank that is
    // killed by a stop signal had not yet installed its handler, so it was still starting up.
    const bool stopped = is_stop_signal(signaled ? code : code - 128);
    limit_deadline(s, s->config->grace);
    if (s->status_is_final || s->killed || (!signaled && (code == 0 || s->failed_child)))
        return;
    if (stopped && !signaled) {
        s->status = EXIT_STOPPED;
    } else if (stopped && (s->asked_to_stop || !s->told_survivors)) {
        record_failure(s, c, EXIT_STOPPED, "was stopped as it started, with nothing to save");
    } else if (!stopped && signaled) {
        snprintf(what, sizeof what, "was killed by signal %d (%s)%s", code, strsignal(code),
                 code == SIGKILL ? ", possibly because memory ran out" : "");
        record_failure(s, c, 128 + code, what);
    } else if (!stopped) {
        snprintf(what, sizeof what, "exited with status %d", code);
        record_failure(s, c, code, what);
    }
}

// Reaps the children that have exited, and kills any processes left in their process groups.
// WNOWAIT delays the reaping until after that kill, because a reaped child's process ID, which is
// also its group's ID, may be reused.
static void reap(Supervisor *s) {
    for (siginfo_t end;
         end.si_pid = 0, waitid(P_ALL, 0, &end, WEXITED | WNOHANG | WNOWAIT) == 0 && end.si_pid;
         waitpid(end.si_pid, NULL, 0)) {
        for (ChildState *c = s->children; c < s->children + s->config->count; c++) {
            if (c->id != end.si_pid)
                continue;
            kill(-c->id, SIGKILL);
            c->id = 0;
            s->alive--;
            lines_close(&c->reader, &(Notes){forward_line, c});
            handle_exit(s, c, end.si_code != CLD_EXITED, end.si_status);
        }
    }
}

// Handles Ctrl-Z. The children are not in the terminal's process group, so the signal reaches only
// this process. It suspends the children and then itself, and resumes them when it is resumed.
static void suspend(const Supervisor *s) {
    signal_all(s, SIGTSTP);
    raise(SIGSTOP);
    signal_all(s, SIGCONT);
}

static void handle_signals(Supervisor *s, int signals) {
    for (struct signalfd_siginfo got; read(signals, &got, sizeof got) == sizeof got;) {
        const int number = (int)got.ssi_signo;
        if (number == SIGTSTP)
            suspend(s);
        if (!is_stop_signal(number) || s->asked_to_stop)
            continue;
        s->asked_to_stop = true;
        signal_all(s, s->config->stop_signal);
        limit_deadline(s, s->config->grace);
        log_line(s, "note: %s: the ranks have %g s to finish the step and save", strsignal(number),
                 s->config->grace);
    }
}

static void kill_survivors(Supervisor *s) {
    for (const ChildState *c = s->children; c < s->children + s->config->count; c++) {
        if (c->id > 0 && !s->failed_child)
            record_failure(s, c, 128 + SIGKILL, "did not end within launch.grace, and was killed");
        else if (c->id > 0)
            log_line(s, "note: %s did not end, and was killed", c->child->name);
    }
    signal_all(s, s->config->kill_signal);
    s->killed = true;
    s->deadline = monotonic_seconds() + KILL_WAIT_SECONDS;
}

static void monitor(Supervisor *s, int signals) {
    const size_t count = s->config->count;
    struct pollfd *polls = allocate(count + 1, sizeof *polls);
    while (s->alive && !(s->killed && monotonic_seconds() > s->deadline)) {
        for (size_t i = 0; i < count; i++)
            polls[i] = (struct pollfd){s->children[i].reader.fd, POLLIN};
        polls[count] = (struct pollfd){signals, POLLIN};
        poll_until(polls, (int)count + 1, monotonic_seconds() + POLL_SECONDS);
        for (size_t i = 0; i < count; i++) {
            if (polls[i].revents)
                lines_read(&s->children[i].reader, &(Notes){forward_line, &s->children[i]});
        }
        handle_signals(s, signals);
        reap(s);
        node_log_poll(&s->log);
        if (!s->told_survivors && monotonic_seconds() > s->tell_survivors_at) {
            s->told_survivors = true;
            signal_all(s, s->config->stop_signal);
        } else if (s->alive && !s->killed && monotonic_seconds() > s->deadline) {
            kill_survivors(s);
        }
    }
    signal_all(s, SIGKILL);
    free(polls);
}

static void start_all(Supervisor *s) {
    for (size_t i = 0; i < s->config->count; i++) {
        ChildState *c = &s->children[i];
        const ChildSpec *child = &s->config->children[i];
        *c = (ChildState){s, child, .reader = {-1, &s->secrets}};
        if (s->failed_child)
            continue;
        const ProcessSpec spec = {&child->command, .environment = &child->environment,
                                  .parent_death_signal = s->config->kill_signal};
        Error error;
        c->id = process_start_detached(&spec, &c->reader.fd, &error);
        s->alive += c->id > 0;
        if (!c->id) {
            c->last_error = string_format("moxie: %s", error.message);
            log_line(s, "%s", c->last_error);
            record_failure(s, c, error.kind == ERROR_INPUT ? EXIT_BAD_INPUT : EXIT_FAILURE,
                           "could not be started");
        }
    }
}

void write_termination_log(const char *path, const char *message) {
    enum { MAX_BYTES = 4096 };
    const int fd = path ? open(path, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NONBLOCK) : -1;
    if (fd < 0)
        return;
    dprintf(fd, "%.*s\n", MAX_BYTES - 1, message);
    close(fd);
}

// Reports which child failed, and writes that and the last error message to the termination log. If
// all ranks hit the same error, only rank 0 prints it, so a node without rank 0 may have no
// message. Such a node refers the user to the first node's log.
static void explain_failure(Supervisor *s) {
    const char *last_error = s->failed_child->last_error;
    for (const ChildState *c = s->children; !last_error && c < s->children + s->config->count; c++)
        last_error = c->last_error;
    const bool reported_elsewhere =
        !last_error && s->status <= 2 && !s->children->child->is_rank_zero;
    char *failure = string_format("moxie: %s%s", s->failure,
                                  reported_elsewhere ? "; the first node's log says why" : ""),
         *message =
             string_format("%s%s%s", last_error ? last_error : "", last_error ? "\n" : "", failure);
    log_line(s, "%s", failure);
    if (s->status != EXIT_STOPPED)
        write_termination_log(s->config->termination_log, message);
    free(message);
    free(failure);
}

int supervise(const SupervisorConfig *config) {
    Supervisor s = {config, allocate(config->count, sizeof(ChildState)), .log = {.socket = -1},
                    .tell_survivors_at = INFINITY, .deadline = INFINITY};
    const Notes notes = {log_note, &s};
    secrets_collect(&s.secrets, &config->children->environment, config->recipe_env);
    // The signals are blocked and read from a signalfd. In a container this process may be PID 1,
    // which receives only signals that it catches or blocks.
    sigset_t wanted, before;
    stop_signals(&wanted);
    sigaddset(&wanted, SIGCHLD);
    sigaddset(&wanted, SIGTSTP);
    sigaddset(&wanted, SIGPIPE); // a closed output pipe must not kill the supervisor
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &wanted, &before);
    const int signals = signalfd(-1, &wanted, SFD_CLOEXEC | SFD_NONBLOCK);
    REQUIRE(signals >= 0);
    if (config->log)
        node_log_open(&s.log, *config->log, &notes);
    if (config->banner)
        log_line(&s, "%s", config->banner);
    if (config->log)
        log_line(&s, "log     %s*.log", s.log.stem);

    start_all(&s);
    monitor(&s, signals);
    for (ChildState *c = s.children; c < s.children + config->count; c++)
        lines_close(&c->reader, &(Notes){forward_line, c});
    if (s.failed_child)
        explain_failure(&s);
    node_log_close(&s.log);

    // Discard any pending signals, which would otherwise be delivered when they are unblocked.
    for (struct signalfd_siginfo late; read(signals, &late, sizeof late) > 0;)
        continue;
    close(signals);
    sigprocmask(SIG_SETMASK, &before, NULL);
    for (size_t i = 0; i < config->count; i++)
        free(s.children[i].last_error);
    free(s.children);
    string_list_free(&s.secrets);
    return s.status;
}
