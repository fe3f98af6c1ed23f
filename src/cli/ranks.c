#include "cli/ranks.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/backend/cuda/cuda.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "engine/comm/mpi/transport.h"
#include "engine/comm/nccl/transport.h"
#include "tools/launch/node/numa.h"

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

static void report_unconnected_ranks(int number) {
    static const char MESSAGE[] =
        "moxie: the job's ranks have met, but NCCL has not connected them "
        "after ten minutes; NCCL_DEBUG=INFO shows how far it gets\n";
    (void)!write(STDERR_FILENO, MESSAGE, sizeof MESSAGE - 1);
    give_up();
}

static void limit_start_up(void (*complain)(int)) {
    signal(SIGALRM, complain);
    alarm(START_UP_SECONDS);
}

static bool is_to_bind(void) {
    const char *wanted = getenv(BIND_VARIABLE);
    return wanted && strcmp(wanted, "1") == 0;
}

// Before NCCL starts its threads and takes its buffers.
static void bind_to_gpu(const Notes *notes) {
    char *address = cuda_pci_address();
    numa_bind("/sys", address, notes);
    free(address);
}

static bool meet(Rendezvous *r, JobId *id, const Notes *notes, Error *error) {
    if (!rendezvous_read(r, error))
        return fail_within(error, "WORLD_SIZE or RANK makes this process one of several ranks "
                                  "(unset both to run it alone)");
    set_transport_defaults(rendezvous_on_one_host(r));
    if (!cuda_select(r->local_rank, error))
        return fail_within(error, "with WORLD_SIZE=%d and no mpirun or srun, each rank needs a GPU",
                           r->own.size);
    if (is_to_bind())
        bind_to_gpu(notes);
    return nccl_meet(r, id, notes, error) || fail_within(error, "rank %d", r->own.rank);
}

static Transport *join_by_rendezvous(const Notes *notes, Error *error) {
    Rendezvous rendezvous;
    JobId id;
    if (!meet(&rendezvous, &id, notes, error))
        return NULL;
    limit_start_up(report_unconnected_ranks);
    return nccl_join(rendezvous.own.rank, rendezvous.own.size, &id, (Alarm){report, give_up});
}

// NULL on failure.
static Transport *join(const Notes *notes, Error *error) {
    if (rendezvous_wanted())
        return join_by_rendezvous(notes, error);
    set_transport_defaults(launched_on_one_host());
    limit_start_up(report_missing_ranks);
    return mpi_join(error);
}

static void leave(Transport *transport, Watchdog *watch) {
    Transport *gpus = transport->gpus;
    const bool has_mpi = gpus != transport;
    watchdog_relax(watch);
    if (gpus)
        nccl_leave(gpus);
    if (has_mpi)
        mpi_leave(transport);
    watchdog_stop(watch);
    if (gpus)
        nccl_free(gpus);
    if (has_mpi)
        mpi_free(transport);
}

typedef struct {
    Notes console;
    RankHealth *health;
} PulsingNotes;

// Long work that computes no op, such as tokenizing, reports its progress: it has not stalled.
static void note_progress(void *context, const char *message) {
    const PulsingNotes *notes = context;
    notes->health->on_progress++;
    notes->console.write(notes->console.context, message);
}

int run_as_rank(int (*run)(Console *, Job *, int, char **), Console *console, int count,
                char **arguments) {
    Error error;
    Transport *transport = NULL;
    if ((rendezvous_wanted() || launched_ranks() > 1) &&
        !(transport = join(&console->notes, &error)))
        return console_fail(console, &error);
    if (!transport && is_to_bind() && cuda_select(0, &error)) // the run reports a missing GPU
        bind_to_gpu(&console->notes);
    Job job = job_open(transport);
    console->is_silent = !job_leads(&job);
    Watchdog *watch =
        transport ? watchdog_start(&job, (Alarm){report, give_up}, &console->notes) : NULL;
    PulsingNotes notes = {console->notes, transport ? &transport->health : NULL};
    if (transport) {
        alarm(0);
        console->notes = (Notes){note_progress, &notes};
    }
    console->notes.on_progress = transport ? &transport->health.on_progress : NULL;
    const int status = run(console, &job, count, arguments);
    console->notes.on_progress = NULL;
    console->notes = notes.console;
    if (transport)
        leave(transport, watch);
    job_close(&job);
    return status;
}
