#include "cli/ranks.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/launch.h"
#include "comm/watch.h"

// Not through stdio: the main thread may be stuck holding its lock.
static void report(int rank, const char *fault) {
    dprintf(STDERR_FILENO, "moxie, rank %d: %s\n", rank, fault);
}

static void give_up(void) {
    _exit(EXIT_FAILURE);
}

// There is no watch until all have joined.
static void report_missing_ranks(int number) {
    static const char MESSAGE[] =
        "moxie: not all of the job's ranks have started after ten minutes\n";
    _Static_assert(START_UP_SECONDS == 10 * 60, "the message says so");
    (void)!write(STDERR_FILENO, MESSAGE, sizeof MESSAGE - 1);
    give_up();
}

typedef struct {
    Notes console;
    Vitals *vitals;
} PulsingNotes;

// Long work that computes no op, such as tokenizing, reports its progress: it has not stalled.
static void note_and_pulse(void *context, const char *message) {
    const PulsingNotes *notes = context;
    notes->vitals->pulse++;
    notes->console.write(notes->console.context, message);
}

int run_as_rank(int (*run)(Console *, Job *, int, char **), Console *console, int count,
                char **arguments) {
    Error error;
    Transport *transport = NULL;
    if (launched_ranks() > 1) {
        signal(SIGALRM, report_missing_ranks);
        alarm(START_UP_SECONDS);
        if (!(transport = mpi_join(&error)))
            return console_fail(console, &error);
    }
    Job job = job_open(transport);
    console->is_silent = !job_leads(&job);
    Watch *watch = transport ? watch_start(&job, (Alarm){report, give_up}, &console->notes) : NULL;
    PulsingNotes notes = {console->notes, transport ? &transport->vitals : NULL};
    if (transport) {
        alarm(0);
        console->notes = (Notes){note_and_pulse, &notes};
    }
    console->notes.pulse = transport ? &transport->vitals.pulse : NULL;
    const int status = run(console, &job, count, arguments);
    console->notes.pulse = NULL;
    console->notes = notes.console;
    if (transport) {
        watch_relax(watch);
        mpi_leave(transport);
        watch_stop(watch);
        mpi_free(transport);
    }
    job_close(&job);
    return status;
}
