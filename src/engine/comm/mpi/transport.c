// The transport on MPI. Open MPI moves bytes only while it is called, so a thread of its own calls
// it while the rank computes. One lock covers every call.
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/util.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "engine/comm/mpi/transport.h"

enum { MAX_MESSAGE_BYTES = 1 << 30, HELPER_MICROSECONDS = 1000 };

typedef struct {
    bool in_use, started;
    Channel channel;
    Message *messages;
    MPI_Request *requests;
    int count, capacity;
    int ended; // the first so many have
} Ticket;

typedef struct {
    Transport transport;
    pthread_mutex_t lock;
    pthread_cond_t started;
    pthread_t helper;
    bool leaving;
    Ticket *tickets;
    int ticket_count;
} Mpi;

static int open_ticket(Transport *transport, Channel channel, Group group) {
    Mpi *mpi = (Mpi *)transport;
    pthread_mutex_lock(&mpi->lock);
    int number = 0;
    while (number < mpi->ticket_count && mpi->tickets[number].in_use)
        number++;
    if (number == mpi->ticket_count) {
        mpi->tickets = reallocate(mpi->tickets, (size_t)++mpi->ticket_count, sizeof(Ticket));
        mpi->tickets[number] = (Ticket){0};
    }
    Ticket *ticket = &mpi->tickets[number];
    *ticket = (Ticket){
        true, false, channel, ticket->messages, ticket->requests, .capacity = ticket->capacity};
    pthread_mutex_unlock(&mpi->lock);
    return number;
}

// It needs no lock, as the helper looks only at tickets that have started.
static void add_message(Transport *transport, int number, Message message) {
    Ticket *ticket = &((Mpi *)transport)->tickets[number];
    for (int64_t done = 0; done < message.bytes; done += MAX_MESSAGE_BYTES) {
        if (ticket->count == ticket->capacity) {
            ticket->capacity = 2 * ticket->capacity + 16;
            ticket->messages =
                reallocate(ticket->messages, (size_t)ticket->capacity, sizeof(Message));
            ticket->requests =
                reallocate(ticket->requests, (size_t)ticket->capacity, sizeof(MPI_Request));
        }
        ticket->messages[ticket->count++] =
            (Message){message.rank, message.sends, (char *)message.data + done,
                      min_i64(message.bytes - done, MAX_MESSAGE_BYTES)};
    }
}

static void check(Mpi *mpi, int status, const Message *message) {
    if (status == MPI_SUCCESS)
        return;
    mpi->transport.health.unreachable = message->rank;
    for (;;)
        pause();
}

static void start_ticket(Transport *transport, int number) {
    Mpi *mpi = (Mpi *)transport;
    Ticket *ticket = &mpi->tickets[number];
    pthread_mutex_lock(&mpi->lock);
    for (int sends = 0; sends < 2; sends++) { // receives first, so that nothing has to be buffered
        for (int i = 0; i < ticket->count; i++) {
            const Message *m = &ticket->messages[i];
            const int tag = (int)ticket->channel;
            if (m->sends && sends)
                check(mpi,
                      MPI_Isend(m->data, (int)m->bytes, MPI_BYTE, m->rank, tag, MPI_COMM_WORLD,
                                &ticket->requests[i]),
                      m);
            else if (!m->sends && !sends)
                check(mpi,
                      MPI_Irecv(m->data, (int)m->bytes, MPI_BYTE, m->rank, tag, MPI_COMM_WORLD,
                                &ticket->requests[i]),
                      m);
        }
    }
    ticket->started = true;
    pthread_cond_signal(&mpi->started);
    pthread_mutex_unlock(&mpi->lock);
}

// Returns whether all its messages have ended.
static bool advance(Mpi *mpi, Ticket *ticket) {
    for (int done = true; done && ticket->ended < ticket->count; ticket->ended += done)
        check(mpi, MPI_Test(&ticket->requests[ticket->ended], &done, MPI_STATUS_IGNORE),
              &ticket->messages[ticket->ended]);
    return ticket->ended == ticket->count;
}

// It yields at first, and sleeps once the wait is long, so that ranks can share cores.
static void wait_for_ticket(Transport *transport, int number) {
    static const double EAGER_SECONDS = 0.02;
    Mpi *mpi = (Mpi *)transport;
    Ticket *ticket = &mpi->tickets[number];
    const double start = monotonic_seconds();
    pthread_mutex_lock(&mpi->lock);
    while (!advance(mpi, ticket)) {
        transport->health.awaited = ticket->messages[ticket->ended].rank;
        pthread_mutex_unlock(&mpi->lock);
        if (monotonic_seconds() - start < EAGER_SECONDS)
            sched_yield();
        else
            usleep(50);
        pthread_mutex_lock(&mpi->lock);
    }
    transport->health.on_progress++;
    transport->health.awaited = NO_RANK;
    ticket->in_use = ticket->started = false;
    pthread_mutex_unlock(&mpi->lock);
}

// It sleeps before it looks, since most exchanges are waited for at once.
static void *help(void *context) {
    Mpi *mpi = context;
    pthread_mutex_lock(&mpi->lock);
    while (!mpi->leaving) {
        pthread_mutex_unlock(&mpi->lock);
        usleep(HELPER_MICROSECONDS);
        pthread_mutex_lock(&mpi->lock);
        bool busy = false;
        for (int i = 0; i < mpi->ticket_count; i++)
            busy |= mpi->tickets[i].started && !advance(mpi, &mpi->tickets[i]);
        if (!busy && !mpi->leaving)
            pthread_cond_wait(&mpi->started, &mpi->lock);
    }
    pthread_mutex_unlock(&mpi->lock);
    return NULL;
}

#ifdef OPEN_MPI
// What the build has made of engine/comm/mpi/loopback.c.
extern const char LOOPBACK_LIBRARY[], LOOPBACK_LIBRARY_END[];
__asm__(".pushsection .rodata\n"
        "LOOPBACK_LIBRARY: .incbin \"" LOOPBACK_LIBRARY_FILE "\"\n"
        "LOOPBACK_LIBRARY_END:\n"
        ".popsection");
#endif

// Unbound, the ranks divide all the cores among them. Open MPI would tie each to one, refuse root
// or more ranks than cores, and follow every exit status but 0 with a page of its own.
const Mpirun *mpi_launcher(void) {
#ifdef OPEN_MPI
    static const char *const WORDS[] = {
        "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--quiet", NULL};
    static const Mpirun MPIRUN = {WORDS, LOOPBACK_LIBRARY, LOOPBACK_LIBRARY_END};
#else
    static const char *const WORDS[] = {"mpiexec", NULL};
    static const Mpirun MPIRUN = {WORDS};
#endif
    return &MPIRUN;
}

Transport *mpi_join(Error *error) {
    int threading, rank, size;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != launched_ranks() || threading < MPI_THREAD_SERIALIZED) {
        if (size != launched_ranks())
            error_set(
                error, ERROR_INPUT,
                "%d ranks were started, but MPI finds %d; use the mpirun of the MPI that Moxie "
                "was built with, or srun --mpi=pmix",
                launched_ranks(), size);
        else
            error_set(error, ERROR_INPUT, "this MPI lacks MPI_THREAD_SERIALIZED");
        MPI_Finalize();
        return NULL;
    }
    Mpi *mpi = allocate(1, sizeof *mpi);
    mpi->transport =
        (Transport){rank, size, open_ticket, add_message, start_ticket, wait_for_ticket, RANK_IDLE};
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    REQUIRE(pthread_mutex_init(&mpi->lock, NULL) == 0 &&
            pthread_cond_init(&mpi->started, NULL) == 0 &&
            pthread_create(&mpi->helper, NULL, help, mpi) == 0);
    return &mpi->transport;
}

void mpi_leave(Transport *transport) {
    Mpi *mpi = (Mpi *)transport;
    pthread_mutex_lock(&mpi->lock);
    mpi->leaving = true;
    pthread_cond_signal(&mpi->started);
    pthread_mutex_unlock(&mpi->lock);
    pthread_join(mpi->helper, NULL);
    MPI_Finalize();
}

void mpi_free(Transport *transport) {
    Mpi *mpi = (Mpi *)transport;
    for (int i = 0; i < mpi->ticket_count; i++) {
        free(mpi->tickets[i].messages);
        free(mpi->tickets[i].requests);
    }
    free(mpi->tickets);
    pthread_cond_destroy(&mpi->started);
    pthread_mutex_destroy(&mpi->lock);
    free(mpi);
}
