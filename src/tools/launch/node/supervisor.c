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

// A process that waits for a hung mount or GPU does not feel even SIGKILL.
static const double TEND_SECONDS = 0.05, DYING_SECONDS = 10;

// After a failure, ranks that have met end each other, and are left this share of their time to say
// why. Those that still wait to meet have to be told.
static const double UNTOLD_SHARE = 1.0 / 15;

typedef struct Supervisor Supervisor;

typedef struct {
    Supervisor *supervisor;
    const Child *child;
    pid_t id; // 0 unless it runs
    LineReader reader;
    char *complaint; // its last line of error
} Running;

struct Supervisor {
    const Supervision *plan;
    Running *all;
    size_t alive;
    StringList secrets;
    NodeLog log;
    bool asked_to_stop, dismissed, killed;
    double dismissal, deadline; // when the rest are told to stop after a failure, and are killed
    int status;
    bool settled; // no later exit changes the status
    const Running *culprit;
    char verdict[256];
};

void stop_signals(sigset_t *signals) {
    struct sigaction hang_up;
    sigemptyset(signals);
    sigaddset(signals, SIGTERM);
    sigaddset(signals, SIGINT);
    sigaddset(signals, SIGUSR1);
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN) // as by nohup
        sigaddset(signals, SIGHUP);
}

static bool is_stop_signal(int number) {
    return number == SIGTERM || number == SIGINT || number == SIGUSR1 || number == SIGHUP;
}

static PRINTF_LIKE(2) void say(Supervisor *s, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = string_vformat(format, arguments);
    va_end(arguments);
    char *line = secrets_mask(&s->secrets, text);
    s->plan->output->write(s->plan->output->context, line);
    node_log_add(&s->log, line);
    free(line);
    free(text);
}

static void say_note(void *supervisor, const char *message) {
    say(supervisor, "note: %s", message);
}

static void pass_on(void *context, const char *line) {
    Running *r = context;
    if (r->child->leads)
        say(r->supervisor, "%s", line);
    else
        say(r->supervisor, "[%s] %s", r->child->name, line);
    if (starts_with(line, "moxie:") || starts_with(line, "moxie,")) {
        free(r->complaint);
        r->complaint = string_copy(line);
    }
}

static void signal_all(const Supervisor *s, int number) {
    for (const Running *r = s->all; r < s->all + s->plan->count; r++) {
        if (r->id > 0)
            kill(-r->id, number);
    }
}

static void allow(Supervisor *s, double seconds) {
    s->deadline = fmin(s->deadline, monotonic_seconds() + seconds);
}

static void blame(Supervisor *s, const Running *r, int status, const char *what) {
    s->status = status;
    s->culprit = r;
    // Status 1 is also how the others follow a rank that has died, which may be reaped after them.
    s->settled = status != EXIT_FAILURE;
    snprintf(s->verdict, sizeof s->verdict, "%s %s", r->child->name, what);
    s->dismissal = fmin(s->dismissal, monotonic_seconds() + UNTOLD_SHARE * s->plan->linger);
    allow(s, s->plan->linger);
}

static void judge(Supervisor *s, const Running *r, bool signalled, int code) {
    char what[128];
    const bool stopped = is_stop_signal(signalled ? code : code - 128);
    allow(s, s->plan->grace);
    if (s->settled || s->killed || (!signalled && (code == 0 || s->culprit)))
        return;
    if (stopped && !signalled) {
        s->status = EXIT_STOPPED;
    } else if (stopped && (s->asked_to_stop || !s->dismissed)) {
        blame(s, r, EXIT_STOPPED, "was stopped as it started, with nothing to save");
    } else if (!stopped && signalled) {
        snprintf(what, sizeof what, "was killed by signal %d (%s)%s", code, strsignal(code),
                 code == SIGKILL ? ", as when memory runs out" : "");
        blame(s, r, 128 + code, what);
    } else if (!stopped) {
        snprintf(what, sizeof what, "exited with status %d", code);
        blame(s, r, code, what);
    }
}

// A child's id stays its own until it is reaped, so what it has left in its group goes first.
static void reap(Supervisor *s) {
    for (siginfo_t end;
         end.si_pid = 0, waitid(P_ALL, 0, &end, WEXITED | WNOHANG | WNOWAIT) == 0 && end.si_pid;
         waitpid(end.si_pid, NULL, 0)) {
        for (Running *r = s->all; r < s->all + s->plan->count; r++) {
            if (r->id != end.si_pid)
                continue;
            kill(-r->id, SIGKILL);
            r->id = 0;
            s->alive--;
            lines_close(&r->reader, &(Notes){pass_on, r});
            judge(s, r, end.si_code != CLD_EXITED, end.si_status);
        }
    }
}

// The children are not in the terminal's group, so Ctrl-Z reaches only this process.
static void suspend(const Supervisor *s) {
    signal_all(s, SIGTSTP);
    raise(SIGSTOP);
    signal_all(s, SIGCONT);
}

static void take_signals(Supervisor *s, int signals) {
    for (struct signalfd_siginfo got; read(signals, &got, sizeof got) == sizeof got;) {
        const int number = (int)got.ssi_signo;
        if (number == SIGTSTP)
            suspend(s);
        if (!is_stop_signal(number) || s->asked_to_stop)
            continue;
        s->asked_to_stop = true;
        signal_all(s, s->plan->stop_signal);
        allow(s, s->plan->grace);
        say(s, "note: %s: the ranks have %g s to finish the step and save", strsignal(number),
            s->plan->grace);
    }
}

static void kill_the_rest(Supervisor *s) {
    for (const Running *r = s->all; r < s->all + s->plan->count; r++) {
        if (r->id > 0 && !s->culprit)
            blame(s, r, 128 + SIGKILL, "did not end within launch.grace, and was killed");
        else if (r->id > 0)
            say(s, "note: %s did not end, and was killed", r->child->name);
    }
    signal_all(s, s->plan->end_signal);
    s->killed = true;
    s->deadline = monotonic_seconds() + DYING_SECONDS;
}

static void attend(Supervisor *s, int signals) {
    const size_t count = s->plan->count;
    struct pollfd *polls = allocate(count + 1, sizeof *polls);
    while (s->alive && !(s->killed && monotonic_seconds() > s->deadline)) {
        for (size_t i = 0; i < count; i++)
            polls[i] = (struct pollfd){s->all[i].reader.fd, POLLIN};
        polls[count] = (struct pollfd){signals, POLLIN};
        poll_until(polls, (int)count + 1, monotonic_seconds() + TEND_SECONDS);
        for (size_t i = 0; i < count; i++) {
            if (polls[i].revents)
                lines_read(&s->all[i].reader, &(Notes){pass_on, &s->all[i]});
        }
        take_signals(s, signals);
        reap(s);
        node_log_poll(&s->log);
        if (!s->dismissed && monotonic_seconds() > s->dismissal) {
            s->dismissed = true;
            signal_all(s, s->plan->stop_signal);
        } else if (s->alive && !s->killed && monotonic_seconds() > s->deadline) {
            kill_the_rest(s);
        }
    }
    signal_all(s, SIGKILL);
    free(polls);
}

static void start_all(Supervisor *s) {
    for (size_t i = 0; i < s->plan->count; i++) {
        Running *r = &s->all[i];
        const Child *child = &s->plan->children[i];
        *r = (Running){s, child, .reader = {-1, &s->secrets}};
        if (s->culprit)
            continue;
        const ProcessSpec spec = {&child->command, .environment = &child->environment,
                                  .parent_death_signal = s->plan->end_signal};
        Error error;
        r->id = process_start_detached(&spec, &r->reader.fd, &error);
        s->alive += r->id > 0;
        if (!r->id) {
            r->complaint = string_format("moxie: %s", error.message);
            say(s, "%s", r->complaint);
            blame(s, r, error.kind == ERROR_INPUT ? EXIT_BAD_INPUT : EXIT_FAILURE,
                  "could not be started");
        }
    }
}

void leave_last_words(const char *path, const char *words) {
    enum { MAX_BYTES = 4096 };
    const int fd = path ? open(path, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NONBLOCK) : -1;
    if (fd < 0)
        return;
    dprintf(fd, "%.*s\n", MAX_BYTES - 1, words);
    close(fd);
}

// What the ranks find together, only rank 0 says.
static void explain_failure(Supervisor *s) {
    const char *complaint = s->culprit->complaint;
    for (const Running *r = s->all; !complaint && r < s->all + s->plan->count; r++)
        complaint = r->complaint;
    const bool said_elsewhere = !complaint && s->status <= 2 && !s->all->child->leads;
    char *verdict = string_format("moxie: %s%s", s->verdict,
                                  said_elsewhere ? "; the first node's log says why" : ""),
         *words =
             string_format("%s%s%s", complaint ? complaint : "", complaint ? "\n" : "", verdict);
    say(s, "%s", verdict);
    if (s->status != EXIT_STOPPED)
        leave_last_words(s->plan->last_words, words);
    free(words);
    free(verdict);
}

int supervise(const Supervision *plan) {
    Supervisor s = {plan, allocate(plan->count, sizeof(Running)), .log = {.socket = -1},
                    .dismissal = INFINITY, .deadline = INFINITY};
    const Notes notes = {say_note, &s};
    secrets_gather(&s.secrets, &plan->children->environment, plan->recipe_env);
    // PID 1 gets only the signals that it catches or blocks.
    sigset_t wanted, before;
    stop_signals(&wanted);
    sigaddset(&wanted, SIGCHLD);
    sigaddset(&wanted, SIGTSTP);
    sigaddset(&wanted, SIGPIPE); // whoever reads the output may end first
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &wanted, &before);
    const int signals = signalfd(-1, &wanted, SFD_CLOEXEC | SFD_NONBLOCK);
    REQUIRE(signals >= 0);
    if (plan->log)
        node_log_open(&s.log, *plan->log, &notes);
    if (plan->greeting)
        say(&s, "%s", plan->greeting);
    if (plan->log)
        say(&s, "log     %s*.log", s.log.stem);

    start_all(&s);
    attend(&s, signals);
    for (Running *r = s.all; r < s.all + plan->count; r++)
        lines_close(&r->reader, &(Notes){pass_on, r});
    if (s.culprit)
        explain_failure(&s);
    node_log_close(&s.log);

    for (struct signalfd_siginfo late; read(signals, &late, sizeof late) > 0;)
        continue;
    close(signals);
    sigprocmask(SIG_SETMASK, &before, NULL);
    for (size_t i = 0; i < plan->count; i++)
        free(s.all[i].complaint);
    free(s.all);
    string_list_free(&s.secrets);
    return s.status;
}
