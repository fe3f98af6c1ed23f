// The MPI transport. Open MPI moves data only during MPI calls, so a progress thread keeps calling
// MPI_Test() while the rank computes. One lock guards every MPI call.
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/util.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "engine/comm/mpi/transport.h"

enum { MAX_MESSAGE_BYTES = 1 << 30, PROGRESS_MICROSECONDS = 1000 };

typedef struct {
    bool in_use, started;
    Channel channel;
    P2pMessage *messages;
    MPI_Request *requests;
    int count, capacity;
    int ended; // messages 0 to ended - 1 are known to have finished
} PendingExchange;

typedef struct {
    Transport transport;
    pthread_mutex_t lock;
    pthread_cond_t started;
    pthread_t progress_thread;
    bool leaving;
    PendingExchange *exchanges;
    int exchange_count;
} Mpi;

static int open_exchange(Transport *transport, Channel channel, ProcessGroup group) {
    Mpi *mpi = (Mpi *)transport;
    pthread_mutex_lock(&mpi->lock);
    int handle = 0;
    while (handle < mpi->exchange_count && mpi->exchanges[handle].in_use)
        handle++;
    if (handle == mpi->exchange_count) {
        mpi->exchanges =
            reallocate(mpi->exchanges, (size_t)++mpi->exchange_count, sizeof(PendingExchange));
        mpi->exchanges[handle] = (PendingExchange){0};
    }
    PendingExchange *exchange = &mpi->exchanges[handle];
    *exchange = (PendingExchange){true,
                                  false,
                                  channel,
                                  exchange->messages,
                                  exchange->requests,
                                  .capacity = exchange->capacity};
    pthread_mutex_unlock(&mpi->lock);
    return handle;
}

// Splits a large message into several, because MPI's counts are ints. This function needs no lock,
// because the progress thread reads only exchanges that have started.
static void add_message(Transport *transport, int handle, P2pMessage message) {
    PendingExchange *exchange = &((Mpi *)transport)->exchanges[handle];
    for (int64_t done = 0; done < message.bytes; done += MAX_MESSAGE_BYTES) {
        if (exchange->count == exchange->capacity) {
            exchange->capacity = 2 * exchange->capacity + 16;
            exchange->messages =
                reallocate(exchange->messages, (size_t)exchange->capacity, sizeof(P2pMessage));
            exchange->requests =
                reallocate(exchange->requests, (size_t)exchange->capacity, sizeof(MPI_Request));
        }
        exchange->messages[exchange->count++] =
            (P2pMessage){message.rank, message.sends, (char *)message.data + done,
                         min_i64(message.bytes - done, MAX_MESSAGE_BYTES)};
    }
}

// On an error, this reports the peer to the watchdog and waits for the watchdog to end the process.
static void check_status(Mpi *mpi, int status, const P2pMessage *message) {
    if (status == MPI_SUCCESS)
        return;
    mpi->transport.health.unreachable = message->rank;
    for (;;)
        pause();
}

static void start_exchange(Transport *transport, int handle) {
    Mpi *mpi = (Mpi *)transport;
    PendingExchange *exchange = &mpi->exchanges[handle];
    pthread_mutex_lock(&mpi->lock);
    // Post the receives before the sends, so that MPI is less likely to have to buffer a message
    // that arrives before its receive.
    for (int sends = 0; sends < 2; sends++) {
        for (int i = 0; i < exchange->count; i++) {
            const P2pMessage *m = &exchange->messages[i];
            const int tag = (int)exchange->channel;
            MPI_Request *request = &exchange->requests[i];
            if (m->sends != sends)
                continue;
            const int status = sends ? MPI_Isend(m->data, (int)m->bytes, MPI_BYTE, m->rank, tag,
                                                 MPI_COMM_WORLD, request)
                                     : MPI_Irecv(m->data, (int)m->bytes, MPI_BYTE, m->rank, tag,
                                                 MPI_COMM_WORLD, request);
            check_status(mpi, status, m);
        }
    }
    exchange->started = true;
    pthread_cond_signal(&mpi->started);
    pthread_mutex_unlock(&mpi->lock);
}

// Tests the exchange's requests in order, stopping at the first unfinished one. Returns whether all
// have finished.
static bool advance(Mpi *mpi, PendingExchange *exchange) {
    for (int done = true; done && exchange->ended < exchange->count; exchange->ended += done)
        check_status(mpi, MPI_Test(&exchange->requests[exchange->ended], &done, MPI_STATUS_IGNORE),
                     &exchange->messages[exchange->ended]);
    return exchange->ended == exchange->count;
}

// Polls until the exchange has finished. Between polls it yields the core, and after SPIN_SECONDS
// it sleeps instead, so that other ranks on the same cores can run.
static void wait_for_exchange(Transport *transport, int handle) {
    static const double SPIN_SECONDS = 0.02;
    Mpi *mpi = (Mpi *)transport;
    PendingExchange *exchange = &mpi->exchanges[handle];
    const double start = monotonic_seconds();
    pthread_mutex_lock(&mpi->lock);
    while (!advance(mpi, exchange)) {
        transport->health.awaited = exchange->messages[exchange->ended].rank;
        pthread_mutex_unlock(&mpi->lock);
        if (monotonic_seconds() - start < SPIN_SECONDS)
            sched_yield();
        else
            usleep(50);
        pthread_mutex_lock(&mpi->lock);
    }
    transport->health.progress_counter++;
    transport->health.awaited = NO_RANK;
    exchange->in_use = exchange->started = false;
    pthread_mutex_unlock(&mpi->lock);
}

// The progress thread sleeps before each poll. The main thread usually waits for an exchange right
// after starting it, and then does the polling itself.
static void *run_progress_thread(void *context) {
    Mpi *mpi = context;
    pthread_mutex_lock(&mpi->lock);
    while (!mpi->leaving) {
        pthread_mutex_unlock(&mpi->lock);
        usleep(PROGRESS_MICROSECONDS);
        pthread_mutex_lock(&mpi->lock);
        bool busy = false;
        for (int i = 0; i < mpi->exchange_count; i++)
            busy |= mpi->exchanges[i].started && !advance(mpi, &mpi->exchanges[i]);
        if (!busy && !mpi->leaving)
            pthread_cond_wait(&mpi->started, &mpi->lock);
    }
    pthread_mutex_unlock(&mpi->lock);
    return NULL;
}

#ifdef OPEN_MPI
// Embeds the library that the build made from engine/comm/mpi/loopback.c.
extern const char LOOPBACK_LIBRARY[], LOOPBACK_LIBRARY_END[];
__asm__(".pushsection .rodata\n"
        "LOOPBACK_LIBRARY: .incbin \"" LOOPBACK_LIBRARY_FILE "\"\n"
        "LOOPBACK_LIBRARY_END:\n"
        ".popsection");
#endif

// By default Open MPI would bind each rank to one core, refuse to run as root or with more ranks
// than cores, and print a page of text after any nonzero exit status. With `--bind-to none`, the
// ranks divide all the cores among themselves.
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
    mpi->transport = (Transport){rank,
                                 size,
                                 open_exchange,
                                 add_message,
                                 start_exchange,
                                 wait_for_exchange,
                                 RANK_HEALTH_INIT};
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    REQUIRE(pthread_mutex_init(&mpi->lock, NULL) == 0 &&
            pthread_cond_init(&mpi->started, NULL) == 0 &&
            pthread_create(&mpi->progress_thread, NULL, run_progress_thread, mpi) == 0);
    return &mpi->transport;
}

void mpi_leave(Transport *transport) {
    Mpi *mpi = (Mpi *)transport;
    pthread_mutex_lock(&mpi->lock);
    mpi->leaving = true;
    pthread_cond_signal(&mpi->started);
    pthread_mutex_unlock(&mpi->lock);
    pthread_join(mpi->progress_thread, NULL);
    MPI_Finalize();
}

void mpi_free(Transport *transport) {
    Mpi *mpi = (Mpi *)transport;
    for (int i = 0; i < mpi->exchange_count; i++) {
        free(mpi->exchanges[i].messages);
        free(mpi->exchanges[i].requests);
    }
    free(mpi->exchanges);
    pthread_cond_destroy(&mpi->started);
    pthread_mutex_destroy(&mpi->lock);
    free(mpi);
}
