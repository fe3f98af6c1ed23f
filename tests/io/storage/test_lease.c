// The lease that replaces flock() on a bucket. tests/services/bucket.sh tests it on a real mount.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/host.h"
#include "io/storage/lease.h"
#include "run/checkpoint/store.h"
#include "support/process.h"

#define TRAIN "train " SMALL_MODEL "data.mock=true train.global_batch=2 train.threads=1 out=run "

static Lease *take(double seconds) {
    Lease *lease;
    assert_ok(lease = lease_take((LeaseRequest){"lease", seconds}, &error));
    return lease;
}

static StringList names_in(const char *folder) {
    StringList names;
    assert_ok(folder_list(folder, &names, &error));
    for (size_t i = 0; i < names.count; i++)
        keep(names.items[i]);
    keep(names.items);
    return names;
}

static void leave_dead_lease(const char *folder, const char *name) {
    assert_ok(folder_create(folder, &error));
    write_text(text_of("%s/%s", folder, name), "{\"host\": \"gone\\u001b\", \"process\": 7}");
}

static void keep_note(void *context, const char *message) {
    *(const char **)context = text_of("%s", message);
}

static void a_live_holder_is_named_and_a_released_lease_is_free(void **state) {
    Lease *first = take(2);
    assert_refused(lease_take((LeaseRequest){"lease", 2}, &error),
                   text_of("process %d on %s", (int)getpid(), host_name().text));
    assert_ok(lease_check(first, &error));
    lease_release(first);
    assert_false(lease_is_present("lease"));
    lease_release(take(1e6));
}

// The wait is the dead holder's lease length, and not the new process's.
static void a_dead_holders_lease_is_waited_out(void **state) {
    leave_dead_lease("lease", "v1-00000000000000ab-3-300ms.json");
    write_text("lease/notes.txt", "not a lease");
    const char *said = "";
    atomic_llong progress_counter = 0;
    const Notes notes = {keep_note, &said, &progress_counter};
    const double start = monotonic_seconds();
    Lease *lease;
    assert_ok(lease = lease_take((LeaseRequest){"lease", 1e6, &notes}, &error));
    assert_true(monotonic_seconds() - start >= 0.3);
    assert_contains(said, "waiting for the lease of process 7 on gone? ");
    assert_true(progress_counter > 0);
    lease_release(lease);
    assert_int_equal(names_in("lease").count, 1);
}

static void the_holders_clock_does_not_matter(void **state) {
    const char *name = "v1-00000000000000ab-3-100ms.json";
    for (int hours = -24; hours <= 24; hours += 48) {
        leave_dead_lease("lease", name);
        const struct timespec written = {time(NULL) + 3600L * hours};
        assert_int_equal(utimensat(AT_FDCWD, text_of("lease/%s", name),
                                   (struct timespec[]){written, written}, 0),
                         0);
        const double start = monotonic_seconds();
        lease_release(take(1e6));
        assert_true(monotonic_seconds() - start >= 0.1);
    }
}

static void a_newer_format_is_refused(void **state) {
    leave_dead_lease("lease", "v2-whatever");
    assert_refused(lease_take((LeaseRequest){"lease", 1}, &error), "a newer Moxie");
    assert_int_equal(names_in("lease").count, 1);
}

static bool always(void *context, Error *error) {
    return true;
}

typedef struct {
    atomic_int inside, overlaps, turns;
} Room;

static void *take_turns(void *context) {
    Room *room = context;
    for (int turn = 0; turn < 3; turn++) {
        Lease *lease = lease_take((LeaseRequest){"lease", 1, NULL, always}, &(Error){0});
        if (lease && lease_check(lease, &(Error){0})) {
            room->overlaps += room->inside++ != 0;
            usleep(2000);
            room->inside--;
            room->turns++;
        }
        lease_release(lease);
    }
    return NULL;
}

static void of_many_that_start_at_once_one_holds_it(void **state) {
    Room room = {0};
    pthread_t threads[8];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, take_turns, &room), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(room.overlaps, 0);
    assert_int_equal(room.turns, 3 * COUNT_OF(threads));
}

static void a_holder_that_cannot_renew_prunes_nothing(void **state) {
    assert_ok(folder_create("saved/step-000000000001", &error));
    Lease *lease = take(0.2);
    assert_int_equal(rename("lease", "away"), 0);
    write_text("lease", "no folder");
    Error error;
    while (lease_check(lease, &error))
        usleep(5000);
    assert_int_equal(error.kind, ERROR_RUN);
    assert_int_equal(rename("lease", "file") || rename("away", "lease"), 0);
    assert_false(store_prune("saved", (Retention){0}, lease, &error));
    assert_contains(error.message, "lost the lease");
    assert_true(path_exists("saved/step-000000000001"));
    lease_release(lease);
}

static Process start_run(const char *settings) {
    const Process process = start_moxie(text_of(TRAIN "train.steps=1e6 %s", settings));
    for (const double start = monotonic_seconds(); !path_exists("run/recipe.yaml"); usleep(2000))
        CHECK(monotonic_seconds() - start < 120, "the run did not start");
    return process;
}

static void jobs_that_disagree_on_the_storage_keep_each_other_out(void **state) {
    static const char *const KINDS[] = {"storage=disk", "storage=bucket lease.seconds=2"};
    for (int i = 0; i < 2; i++) {
        const Process first = start_run(KINDS[i]);
        kill(first.id, i ? 0 : SIGSTOP); // flock() holds even while its process is stopped
        const Outcome second = finish(start_moxie(text_of(TRAIN "train.steps=1 %s", KINDS[1 - i])));
        kill(first.id, SIGKILL);
        finish(first);
        assert_int_equal(second.status, 2);
        assert_contains(second.output, "in use by another process");
        assert_int_equal(rename("run", text_of("run%d", i)), 0);
    }
}

static void a_copied_folder_is_usable_on_a_disk(void **state) {
    run_moxie(0, TRAIN "train.steps=1 storage=bucket");
    assert_false(lease_is_present("run/.lease"));
    leave_dead_lease("run/.lease", "v1-00000000000000ab-3-50ms.json");
    assert_contains(run_moxie(0, TRAIN "train.steps=2"), "resuming from the checkpoint of step 1");
    assert_false(lease_is_present("run/.lease"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_live_holder_is_named_and_a_released_lease_is_free),
        TEST(a_dead_holders_lease_is_waited_out),
        TEST(the_holders_clock_does_not_matter),
        TEST(a_newer_format_is_refused),
        TEST(of_many_that_start_at_once_one_holds_it),
        TEST(a_holder_that_cannot_renew_prunes_nothing),
        TEST(jobs_that_disagree_on_the_storage_keep_each_other_out),
        TEST(a_copied_folder_is_usable_on_a_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
