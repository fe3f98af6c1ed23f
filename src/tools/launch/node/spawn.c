#include "tools/launch/node/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <omp.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

StringList environment_inherit(bool (*leaves_out)(const char *entry)) {
    StringList environment = {0};
    for (char **entry = environ; *entry; entry++) {
        if (!leaves_out || !leaves_out(*entry))
            string_list_take(&environment, string_copy(*entry));
    }
    return environment;
}

void environment_set(StringList *environment, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *entry = string_vformat(format, arguments);
    va_end(arguments);
    for (size_t i = 0; i < environment->count; i++) {
        if (strncmp(environment->items[i], entry, strcspn(entry, "=") + 1) == 0) {
            free(environment->items[i]);
            environment->items[i] = entry;
            return;
        }
    }
    string_list_take(environment, entry);
}

// With OMP_PROC_BIND, OpenMP has tied this thread to its first place, and the next program would
// take that for the whole machine.
static void regain_cores(void) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int place = 0; place < omp_get_num_places(); place++) {
        const int count = omp_get_place_num_procs(place);
        int *ids = allocate((size_t)count, sizeof *ids);
        omp_get_place_proc_ids(place, ids);
        for (int i = 0; i < count; i++)
            CPU_SET((size_t)ids[i], &cores);
        free(ids);
    }
    if (CPU_COUNT(&cores))
        sched_setaffinity(0, sizeof cores, &cores);
}

static char **ended_by_null(const StringList *list) {
    char **items = allocate(list->count + 1, sizeof *items);
    for (size_t i = 0; i < list->count; i++)
        items[i] = list->items[i];
    return items;
}

bool become(const StringList *command, const StringList *environment, Error *error) {
    char **words = ended_by_null(command), **entries = ended_by_null(environment);
    regain_cores();
    execvpe(command->items[0], words, entries);
    error_set(error, errno == ENOENT || errno == EACCES ? ERROR_INPUT : ERROR_RUN,
              "cannot run %s: %s", command->items[0], strerror(errno));
    free(entries);
    free(words);
    return false;
}

// A signal that was sent meanwhile has been held, and now has its usual effect.
static void restore_signals(void) {
    sigset_t none;
    sigemptyset(&none);
    signal(SIGTERM, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    signal(SIGUSR1, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

pid_t spawn(const StringList *command, const StringList *environment, int orphan_signal,
            int *output) {
    const pid_t parent = getpid();
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return 0;
    const pid_t child = fork();
    if (child == 0) {
        Error error;
        setpgid(0, 0);
        if (prctl(PR_SET_PDEATHSIG, orphan_signal) != 0 || getppid() != parent)
            _exit(EXIT_FAILURE);
        dup2(ends[1], STDOUT_FILENO);
        dup2(ends[1], STDERR_FILENO);
        close(STDIN_FILENO);
        (void)!open("/dev/null", O_RDONLY); // it takes the lowest number
        restore_signals();
        become(command, environment, &error);
        dprintf(STDERR_FILENO, "moxie: %s\n", error.message);
        _exit(error.kind == ERROR_INPUT ? 2 : EXIT_FAILURE);
    }
    close(ends[1]);
    if (child < 0) {
        close(ends[0]);
        return 0;
    }
    setpgid(child, child); // whichever of the two comes first
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *output = ends[0];
    return child;
}
