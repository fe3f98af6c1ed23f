// Metrics and events on a disk and on a bucket, through kills and failures.
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/host.h"
#include "base/text.h"
#include "run/log/history.h"
#include "run/log/metrics_logger.h"
#include "run/recipe/load.h"
#include "support/event_files.h"
#include "support/process.h"

// The linker wraps the calls that change a file with these functions.
// A positive `changes_to_live` counts down to a kill.
static atomic_llong changes_to_live, bytes_written;
static atomic_bool bucket_fails, bucket_hangs;
int __real_rename(const char *from, const char *to), __real_unlink(const char *path);
int __real_usleep(useconds_t time);
ssize_t __real_pwrite(int fd, const void *data, size_t size, off_t at);

static bool is_last_change(void) {
    return atomic_fetch_sub(&changes_to_live, 1) == 1;
}

int __wrap_rename(const char *from, const char *to) {
    if (is_last_change())
        raise(SIGKILL);
    while (bucket_hangs)
        __real_usleep(200);
    errno = EIO;
    return bucket_fails ? -1 : __real_rename(from, to);
}

int __wrap_unlink(const char *path) {
    if (is_last_change())
        raise(SIGKILL);
    return __real_unlink(path);
}

ssize_t __wrap_pwrite(int fd, const void *data, size_t size, off_t at) {
    if (is_last_change() && __real_pwrite(fd, data, size * 2 / 3, at) >= 0)
        raise(SIGKILL);
    bytes_written += (long long)size;
    return __real_pwrite(fd, data, size, at);
}

// fsync() and long sleeps make no difference to a kill, and would slow the test.
int __wrap_fsync(int fd) {
    return 0;
}

int __wrap_usleep(useconds_t time) {
    return __real_usleep(time < 1000 ? time : 1000);
}

enum { MAX_STEPS = 4000 };

typedef struct {
    Recipe recipe;
    Notes notes;
    int note_count;
    Lease *lease;
    MetricsLogger logger;
} Run;

static void count_note(void *context, const char *message) {
    ((Run *)context)->note_count++;
}

static Run *new_run(double flush_seconds) {
    Run *run = keep(allocate(1, sizeof *run));
    const char *const settings[] = {"data.mock=true", "out=run"};
    assert_ok(folder_create("run", &error) &&
              recipe_load(&run->recipe, NULL, settings, COUNT_OF(settings), NULL, &error));
    run->recipe.log.flush_seconds = flush_seconds;
    run->notes = (Notes){count_note, run};
    return run;
}

static bool open_book(Run *run, bool on_bucket, int64_t step, Error *error) {
    return metrics_logger_open(&run->logger, &run->recipe, on_bucket, run->lease, step, &run->notes,
                               error);
}

static void close_run(Run *run) {
    metrics_logger_close(&run->logger);
    lease_release(run->lease);
    recipe_free(&run->recipe);
}

static void add_step(Run *run, int64_t step, double loss) {
    metrics_logger_add(&run->logger,
                       &(StepMetrics){step, {.total = loss}, .caveats = &(StringList){0}});
}

static bool take_loss(void *context, json_t *line, Error *error) {
    Series *losses = context;
    assert_int_equal(json_integer_value(json_object_get(line, "step")), losses->count + 1);
    assert_true(losses->count < MAX_STEPS);
    losses->values[losses->count++] = json_number_value(json_object_get(line, "loss"));
    return true;
}

static Series history_losses(const char *out) {
    Series losses = {keep(allocate(MAX_STEPS, sizeof(double)))};
    assert_ok(history_read(out, take_loss, &losses, &error));
    return losses;
}

// What the jobs have reported to the test. A step's loss is the number of the job that wrote it.
typedef struct {
    int64_t synced;
    double losses[MAX_STEPS];
} JobRecord;

static bool run_job(Run *run, JobRecord *job_record, int job, bool on_bucket, uint64_t counter) {
    Error error;
    bool ok = open_book(run, on_bucket, job_record->synced, &error);
    const int64_t last = job_record->synced + draw(&counter, 0, 40);
    for (int64_t step = job_record->synced + 1; ok && step <= last; step++) {
        job_record->losses[step - 1] = job;
        add_step(run, step, job);
        ok = (draw(&counter, 0, 1) || metrics_logger_sync(&run->logger, &error));
        if (ok && !draw(&counter, 0, 7) && (ok = metrics_logger_sync(&run->logger, &error)))
            job_record->synced = step;
    }
    ok = ok && metrics_logger_sync(&run->logger, &error) &&
         metrics_logger_finish(&run->logger, &error);
    job_record->synced = ok ? last : job_record->synced;
    return ok && !run->note_count;
}

// Until the next job has written a step, what follows the checkpoint may be stale or have gaps.
static void assert_losses(Series losses, const JobRecord *job_record, bool ended) {
    assert_in_range(losses.count, job_record->synced, ended ? job_record->synced : MAX_STEPS);
    assert_memory_equal(losses.values, job_record->losses,
                        (size_t)job_record->synced * sizeof(double));
}

static void jobs_killed_at_any_point_leave_each_step_once(void **state) {
    enum { JOBS = 150 };
    Run *run = new_run(1e6);
    JobRecord *job_record =
        mmap(NULL, sizeof *job_record, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    uint64_t counter = 0;
    int kills = 0;
    for (int job = 1; job <= JOBS; job++) {
        const bool on_bucket = draw(&counter, 0, 2);
        const int64_t changes = job == 1 ? 0 : draw(&counter, 1, job % 2 ? 10 : 120);
        if (!draw(&counter, 0, 3)) // as when the newest checkpoint is damaged
            job_record->synced = max_i64(0, job_record->synced - draw(&counter, 0, 25));
        const pid_t child = fork();
        if (!child) {
            changes_to_live = changes;
            _exit(!run_job(run, job_record, job, on_bucket, (uint64_t)job << 32));
        }
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        CHECK(status == 0 || status == SIGKILL, "job %d ended with %d", job, status);
        kills += status != 0;
        assert_losses(history_losses("run"), job_record, !status);
        assert_losses(shown_series("run", "loss/loss", ON_SESSION_START), job_record, !status);
        assert_losses(shown_series("run", "loss/loss", ON_EARLIER_STEP), job_record, !status);
        if (!status && job_record->synced)
            assert_losses(read_metric("run", "loss"), job_record, true);
    }
    assert_in_range(kills, JOBS / 2, JOBS - 10);
    assert_true(job_record->synced > 100);
    munmap(job_record, sizeof *job_record);
    close_run(run);
}

static void a_bucket_that_hangs_or_fails_holds_up_only_a_checkpoint(void **state) {
    Run *run = new_run(0);
    assert_ok(open_book(run, true, 0, &error));
    bucket_hangs = true;
    for (int step = 1; step <= 20; step++)
        add_step(run, step, step);
    assert_int_equal(history_losses("run").count, 0);

    bucket_fails = true;
    bucket_hangs = false;
    Error problem;
    assert_false(metrics_logger_sync(&run->logger, &problem));
    assert_contains(problem.message, strerror(EIO));
    for (int step = 21; step <= 30; step++)
        add_step(run, step, step);
    assert_int_equal(run->note_count, 2); // one for each log

    bucket_fails = false; // nothing asks for this flush
    for (const double start = monotonic_seconds(); history_losses("run").count < 30; usleep(999))
        CHECK(monotonic_seconds() - start < 120, "the steps never came");
    assert_false(path_exists("run/metrics.jsonl"));
    assert_ok(metrics_logger_finish(&run->logger, &error));
    assert_int_equal(read_metric("run", "loss").count, 30);
    const Series shown = shown_series("run", "loss/loss", ON_SESSION_START);
    assert_int_equal(shown.count, 30);
    assert_memory_equal(shown.values, read_metric("run", "loss").values, 30 * sizeof(double));
    close_run(run);
}

static void steps_that_wait_are_not_written_once_the_lease_is_lost(void **state) {
    Run *run = new_run(1e6);
    assert_ok(run->lease = lease_take((LeaseRequest){"lease", 2}, &error));
    assert_ok(open_book(run, true, 0, &error));
    add_step(run, 1, 1);
    assert_ok(metrics_logger_sync(&run->logger, &error));
    add_step(run, 2, 2);
    assert_int_equal(rename("lease", "away"), 0);
    Error problem;
    while (lease_check(run->lease, &problem))
        usleep(999);
    assert_false(metrics_logger_finish(&run->logger, &problem));
    assert_contains(problem.message, "lost the lease");
    assert_int_equal(history_losses("run").count, 1);
    assert_int_equal(shown_series("run", "loss/loss", ON_SESSION_START).count, 1);
    assert_false(path_exists("run/metrics.jsonl"));
    close_run(run);
}

static void flush_step(Segments *segments, int64_t step) {
    char line[64];
    const Bytes buffer = {
        line,
        (size_t)snprintf(line, sizeof line, "{\"step\": %lld, \"loss\": 1}\n", (long long)step)};
    assert_ok(segments_add(segments, &buffer, step, step, &error) &&
              segments_compact(segments, &error));
    segments_remove_replaced(segments, 0);
}

static Segments flushed_steps(int64_t steps) {
    Segments segments;
    assert_ok(segments_list(&segments, &METRICS_FORMAT, "run", &error) &&
              segments_prepare(&segments, &error));
    for (int64_t step = 1; step <= steps; step++)
        flush_step(&segments, step);
    return segments;
}

static void many_flushes_leave_few_files_and_write_little(void **state) {
    enum { STEPS = 1500 };
    bytes_written = 0;
    Segments segments = flushed_steps(STEPS);
    assert_in_range(count_files("run/metrics"), 1, 32); // four sizes, and under 8 of each
    assert_int_equal(history_losses("run").count, STEPS);
    const int64_t written = bytes_written;
    assert_ok(segments_export(&segments, "whole", &error));
    assert_true(written <= 4 * (bytes_written - written));
    segments_free(&segments);
}

typedef struct {
    Segments segments;
    Series losses;
} Race;

static bool take_loss_and_flush(void *context, json_t *line, Error *error) {
    Race *race = context;
    for (int i = 0; i < 3 && segments_last_step(&race->segments) < 200; i++)
        flush_step(&race->segments, segments_last_step(&race->segments) + 1);
    return take_loss(&race->losses, line, error);
}

static void a_reader_follows_a_run_that_merges_what_it_reads(void **state) {
    Race race = {flushed_steps(63), {keep(allocate(MAX_STEPS, sizeof(double)))}};
    assert_ok(history_read("run", take_loss_and_flush, &race, &error));
    assert_true(race.losses.count > 63); // so it had to look again
    segments_free(&race.segments);
}

static void of_a_file_and_segments_those_that_reach_further_count(void **state) {
    Segments segments = flushed_steps(2);
    segments_free(&segments);
    write_text("run/metrics/notes.txt", "mine");
    write_text("run/metrics.jsonl", "{\"step\": 1, \"loss\": 7}\n");
    assert_int_equal(history_losses("run").count, 2);
    write_text("run/metrics.jsonl", "\xef\xbb\xbf{\"step\":1,\"loss\":7}\r\n\r\n{\"step\":2}\r\n"
                                    "{\"loss\":0,\"step\":3}\r\n{\"step\": 4, \"lo");
    assert_string_equal(run_moxie(0, "metrics run"),
                        "{\"step\":1,\"loss\":7}\n{\"step\":2}\n{\"loss\":0,\"step\":3}\n");
    write_text("run/metrics.jsonl", "{\"step\": 1}\nwords\n{\"step\": 3}\n");
    assert_contains(run_moxie(2, "metrics run"), "metrics.jsonl:2: this line is not");
    write_text("run/metrics/v2.0000000009.anything", "");
    assert_contains(run_moxie(2, "metrics run"), "needs a newer Moxie");
    assert_contains(run_moxie(2, "metrics elsewhere"), "not a run folder, or has no metrics");
}

static void events_sum_up_the_experts_and_mxfp8(void **state) {
    Run *run = new_run(0);
    const StepMetrics m = {.step = 1,
                           .expert_load = (int64_t[]){2, 2, 2, 2, 6, 2, 0, 0},
                           .moe_layers = 2,
                           .experts = 4,
                           .numerics =
                               (char[]){"{\"a\":{\"input\":{\"underflow\":0.5,\"error\":null}},"
                                        "\"b\":{\"input\":{\"underflow\":0,\"error\":0.25}}}"},
                           .caveats = &(StringList){0}};
    assert_ok(open_book(run, false, 0, &error));
    metrics_logger_add(&run->logger, &m);
    static const NamedLoss EXPECTED[] = {
        {"imbalance/moe_layer_00", 1},       {"imbalance/moe_layer_01", 3},
        {"experts/imbalance_max", 3},        {"experts/imbalance_mean", 2},
        {"experts/idle_share", 0.25},        {"mxfp8/input_underflow_max", 0.5},
        {"mxfp8/input_underflow_mean", 0.25}};
    for (size_t i = 0; i < COUNT_OF(EXPECTED); i++)
        assert_near(shown_series("run", EXPECTED[i].name, ON_EARLIER_STEP).values[0],
                    EXPECTED[i].value, 0);
    assert_true(isnan(shown_series("run", "mxfp8/input_error_max", ON_EARLIER_STEP).values[0]));
    close_run(run);
}

#define TRAIN "train " SMALL_MODEL "data.mock=true train.threads=1 train.steps=9 "

static void a_run_moves_between_a_bucket_and_a_disk(void **state) {
    run_moxie(0, TRAIN "out=whole log.tensorboard=false");
    assert_false(path_exists("whole/tensorboard"));
    run_moxie(0, TRAIN "out=first train.stop_after=2");
    run_moxie(0, TRAIN "out=first train.stop_after=5 storage=bucket");
    assert_string_equal(run_moxie(0, "metrics first"), read_file("first/metrics.jsonl", NULL));
    assert_int_equal(unlink("first/metrics.jsonl"), 0); // as after a kill
    assert_int_equal(rename("first", "run"), 0);
    assert_contains(run_moxie(0, "train run/recipe.yaml storage=disk"), "checkpoint of step 5");
    assert_false(path_exists("run/metrics"));
    assert_same_metric("run", "whole", "loss");
    const Series shown = shown_series("run", "loss/loss", ON_SESSION_START);
    assert_int_equal(shown.count, 9);
    for (int i = 0; i < 9; i++)
        assert_near(shown.values[i], (float)read_metric("run", "loss").values[i], 0);
}

static void events_that_cannot_be_written_get_one_warning(void **state) {
    assert_ok(folder_create("run", &error));
    write_text("run/tensorboard", "in the way");
    const char *output = run_moxie(0, TRAIN "out=run checkpoint.every=2");
    assert_contains(output, "TensorBoard may lack steps");
    assert_null(strstr(strstr(output, "TensorBoard") + 1, "TensorBoard"));
    assert_int_equal(read_metric("run", "loss").count, 9);
}

static void stored_segments_of_format_1_are_read(void **state) {
    const char *lines = run_moxie(0, "metrics " FIXTURES "/segments_v1");
    assert_contains(lines, "}\n{\"step\": 2, ");
    assert_contains(lines, "}\n{\"step\": 3, \"loss\": 5.560637474060059,");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(jobs_killed_at_any_point_leave_each_step_once),
        TEST(a_bucket_that_hangs_or_fails_holds_up_only_a_checkpoint),
        TEST(steps_that_wait_are_not_written_once_the_lease_is_lost),
        TEST(many_flushes_leave_few_files_and_write_little),
        TEST(a_reader_follows_a_run_that_merges_what_it_reads),
        TEST(of_a_file_and_segments_those_that_reach_further_count),
        TEST(events_sum_up_the_experts_and_mxfp8),
        TEST(a_run_moves_between_a_bucket_and_a_disk),
        TEST(stored_segments_of_format_1_are_read),
        TEST(events_that_cannot_be_written_get_one_warning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
