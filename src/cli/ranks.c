#include "cli/ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/launch.h"

volatile sig_atomic_t stop_signal;

// Not through stdio: the main thread may be stuck holding its lock.
static void warn(int rank, const char *message) {
    dprintf(STDERR_FILENO, "moxie, rank %d: %s\n", rank, message);
}

static void give_up(void) {
    _exit(EXIT_FAILURE);
}

int run_as_rank(int (*run)(Console *, Job *, int, char **), Console *console, int count,
                char **arguments) {
    Error error;
    Transport *transport = NULL;
    if (launched_ranks() > 1 &&
        !(transport = mpi_join(&(Alarm){warn, give_up, &stop_signal}, &error)))
        return console_fail(console, &error);
    Job job = job_open(transport);
    console->is_silent = !job_leads(&job);
    const int status = run(console, &job, count, arguments);
    comm_max(&job.comm,
             0); // the launcher kills all once one exits, and rank 0 may still be speaking
    job_close(&job);
    if (transport)
        mpi_leave(transport);
    return status;
}
