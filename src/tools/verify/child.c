#include "tools/verify/child.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"

void signals_hold(Signals *signals) {
    static const int STOPS[] = {SIGINT, SIGTERM, SIGHUP};
    *signals = (Signals){0};
    sigemptyset(&signals->stops);
    for (size_t i = 0; i < COUNT_OF(STOPS); i++) {
        struct sigaction action;
        if (sigaction(STOPS[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN) // as by nohup
            sigaddset(&signals->stops, STOPS[i]);
    }
    sigset_t held = signals->stops;
    sigaddset(&held, SIGCHLD);
    sigaddset(&held, SIGPIPE); // Ctrl-C also ends the `tee` that reads our log
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &held, &signals->former);
}

int signals_caught(Signals *signals) {
    for (int number; (number = sigtimedwait(&signals->stops, NULL, &(struct timespec){0})) > 0;)
        signals->caught = signals->caught ? signals->caught : number;
    return signals->caught;
}

void signals_release(Signals *signals) {
    signals_caught(signals);
    sigprocmask(SIG_SETMASK, &signals->former, NULL);
}

// Between fork() and exec, so only calls that are safe there. It does not outlive its parent.
static _Noreturn void become(const char *program, char **words, const char *folder,
                             const Signals *signals, int output, int log, pid_t parent) {
    sigprocmask(SIG_SETMASK, &signals->former, NULL);
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent && chdir(folder) == 0 &&
        dup2(output, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0)
        execv(program, words);
    _exit(127);
}

// The first request lets it finish its step; a second does not.
static int wait_for(pid_t child, Signals *signals) {
    sigset_t awaited = signals->stops;
    sigaddset(&awaited, SIGCHLD);
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        // Another thread may take the SIGCHLD.
        const int number = sigtimedwait(&awaited, NULL, &(struct timespec){.tv_sec = 1});
        if (number > 0 && number != SIGCHLD) {
            kill(child, signals->caught ? SIGKILL : SIGTERM);
            signals->caught = signals->caught ? signals->caught : number;
        }
    }
    return shell_status(status);
}

static char *read_from(int fd, int64_t start) {
    const int64_t size = max_i64(lseek(fd, 0, SEEK_END) - start, 0);
    char *text = allocate((size_t)size + 1, 1);
    file_read_at(fd, "", start, text, size, &(Error){0});
    return text;
}

bool child_run(const StringList *words, const char *folder, Signals *signals, Finished *finished,
               Error *error) {
    char *program = own_program(), *path = string_format("%s/commands.log", folder),
         *command = shell_command(words), **argv = allocate(words->count + 1, sizeof *argv);
    memcpy(argv, words->items, words->count * sizeof *argv);
    const int output = memfd_create("output", MFD_CLOEXEC),
              log = open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    const bool ready = output >= 0 && log >= 0 && dprintf(log, "$ %s\n", command) > 0;
    const int64_t start = ready ? lseek(log, 0, SEEK_END) : 0;
    const pid_t parent = getpid(), child = ready ? fork() : -1;
    if (child == 0)
        become(program, argv, folder, signals, output, log, parent);
    *finished = (Finished){.status = EXIT_FAILURE};
    if (child < 0)
        error_set(error, ERROR_RUN, "cannot run %s in %s: %s", program, folder, strerror(errno));
    else
        *finished = (Finished){.status = wait_for(child, signals)};
    finished->output = child > 0 ? read_from(output, 0) : NULL;
    finished->notes = child > 0 ? read_from(log, start) : NULL;
    if (output >= 0)
        close(output);
    if (log >= 0)
        close(log);
    free(argv);
    free(command);
    free(path);
    free(program);
    return child > 0;
}
