// Tests the watchdog on ranks that only pretend to work and to wait.
#include <pthread.h>
#include <unistd.h>

#include "engine/comm/bootstrap/watchdog.h"
#include "support/check.h"
#include "support/ranks.h"

static const double TIMEOUT = 1;
static char faults[3][256];
static atomic_int terminated;

static void report(int rank, const char *fault) {
    snprintf(faults[rank], sizeof faults[rank], "%s", fault);
}

static void terminate(void) {
    terminated++;
    pthread_exit(NULL);
}

// Ranks 0 and 1 wait for rank 2, which works for a while, and then waits too.
static void wait_for_rank_two(Job *job, void *unused) {
    RankHealth *health = &job->comm.transport->health;
    health->awaited = job->comm.rank < 2 ? 2 : NO_RANK;
    Watchdog *watchdog = watchdog_start(job, (FaultHandler){report, terminate}, NULL);
    health->timeout = TIMEOUT;
    for (const double start = monotonic_seconds(); monotonic_seconds() - start < 4 * TIMEOUT;
         usleep(10000))
        health->progress_counter += job->comm.rank == 2;
    CHECK(!*faults[job->comm.rank], "a false alarm: %s", faults[job->comm.rank]);
    if (job->comm.rank == 2)
        health->awaited = 0;
    for (const double start = monotonic_seconds(); terminated < 3; usleep(10000))
        CHECK(monotonic_seconds() - start < 60, "there is no alarm");
    watchdog_stop(watchdog);
}

static void a_wait_is_a_fault_only_if_nobody_works(void **state) {
    run_ranks_promptly(3, wait_for_rank_two, NULL);
    for (int rank = 0; rank < 3; rank++)
        assert_contains(faults[rank], "does not answer");
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(a_wait_is_a_fault_only_if_nobody_works)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
