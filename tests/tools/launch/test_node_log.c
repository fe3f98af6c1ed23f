// A node's log, on a disk and on a bucket, and when its storage fails.
#include "tools/launch/node/log.h"

#include <signal.h>
#include <unistd.h>

#include "base/host.h"
#include "support/check.h"

static const Recipe DISK = {.storage = STORAGE_DISK}, BUCKET = {.storage = STORAGE_BUCKET};

typedef struct {
    NodeLog log;
    Notes notes;
    int warnings;
    const char *warning;
} LogFixture;

static void remember(void *context, const char *message) {
    LogFixture *fixture = context;
    fixture->warnings++;
    fixture->warning = text_of("%s", message);
}

static LogFixture *open_log(const Recipe *recipe, int64_t segment_bytes) {
    LogFixture *fixture = keep(allocate(1, sizeof *fixture));
    fixture->notes = (Notes){remember, fixture};
    node_log_open(&fixture->log, (LogSettings){recipe, "logs", "pod", 0.01, 600, segment_bytes, 3},
                  &fixture->notes);
    return fixture;
}

// Returns the contents of the log's files, in the order of their names.
static const char *logged(size_t *files) {
    StringList names;
    const char *text = "";
    folder_list("logs", &names, &(Error){0});
    for (size_t i = 0; i < names.count; i++) {
        char *part =
            file_read(text_of("logs/%s", names.items[i]), INT32_MAX, &(int64_t){0}, &(Error){0});
        text = part ? text_of("%s%s", text, (char *)keep(part)) : text;
    }
    *files = names.count;
    string_list_free(&names);
    return text;
}

#define POLL_UNTIL(fixture, condition)                                            \
    for (const double start = monotonic_seconds(); !(condition); usleep(10000)) { \
        CHECK(monotonic_seconds() - start < 60, "never: %s", #condition);         \
        node_log_poll(&(fixture)->log);                                           \
    }

static void add_and_await(LogFixture *fixture, const char *line) {
    node_log_add(&fixture->log, line);
    POLL_UNTIL(fixture, strstr(logged(&(size_t){0}), line))
}

static void lines_are_live_and_each_attempt_has_its_own_file(void **state) {
    size_t files;
    for (int attempt = 0; attempt < 2; attempt++) {
        LogFixture *fixture = open_log(&DISK, 10);
        add_and_await(fixture, text_of("live %d", attempt));
        node_log_add(&fixture->log, text_of("last %d", attempt));
        node_log_close(&fixture->log);
        assert_contains(logged(&files), text_of("Z last %d\n", attempt));
        assert_int_equal(fixture->warnings, 0);
    }
    assert_contains(logged(&files), "Z live 0\n");
    assert_int_equal(files, 2);
}

static void a_growing_segment_replaces_its_file_and_never_changes_it(void **state) {
    LogFixture *fixture = open_log(&BUCKET, 1000);
    add_and_await(fixture, "one");
    assert_int_equal(link(text_of("%s.000001.1.log", fixture->log.stem), "first"), 0);
    node_log_add(&fixture->log, "two");
    node_log_close(&fixture->log);
    size_t files;
    assert_contains(logged(&files), "Z one\n");
    assert_contains(logged(&files), "Z two\n");
    assert_int_equal(files, 1);
    assert_contains(read_file("first", NULL), "Z one\n");
    assert_null(strstr(read_file("first", NULL), "two"));
}

static void a_long_run_keeps_its_first_and_latest_segments(void **state) {
    LogFixture *fixture = open_log(&BUCKET, 250); // ten of these lines
    for (int i = 100; i < 305; i++)
        node_log_add(&fixture->log, text_of("n%d", i));
    node_log_close(&fixture->log);
    size_t files;
    const char *text = logged(&files);
    assert_int_equal(files, 7);
    for (int i = 100; i < 305; i++) {
        const char *found = strstr(text, text_of("Z n%d\n", i));
        assert_int_equal(found != NULL, i < 130 || i >= 270);
        text = found ? found : text;
    }
}

static void a_log_that_cannot_be_written_warns_once_and_catches_up(void **state) {
    write_text("logs", "in the way");
    LogFixture *fixture = open_log(&DISK, 10);
    node_log_add(&fixture->log, "early");
    POLL_UNTIL(fixture, fixture->warnings)
    assert_contains(fixture->warning, "cannot create the folder logs");
    unlink("logs");
    add_and_await(fixture, "late");
    node_log_close(&fixture->log);
    assert_contains(logged(&(size_t){0}), "Z early\n");
    assert_int_equal(fixture->warnings, 1);
}

static void a_writer_that_hangs_holds_nothing_up(void **state) {
    LogFixture *fixture = open_log(&DISK, 10);
    kill(fixture->log.writer, SIGSTOP);
    const char *line = text_of("%10000s", "filler");
    for (int i = 0; i < 300; i++)
        node_log_add(&fixture->log, line);
    assert_true(fixture->log.lost_lines > 0);
    fixture->log.settings.hang_seconds = 0.05;
    POLL_UNTIL(fixture, fixture->warnings)
    assert_contains(fixture->warning, "logs has not completed a write");
    kill(fixture->log.writer, SIGCONT);
    fixture->log.settings.hang_seconds = 600;
    node_log_close(&fixture->log);
    assert_contains(logged(&(size_t){0}), "this log could not keep up, and lacks");
    assert_int_equal(fixture->warnings, 1);

    fixture = open_log(&DISK, 10);
    kill(fixture->log.writer, SIGSTOP);
    fixture->log.settings.hang_seconds = 0.05;
    node_log_close(&fixture->log);
    assert_int_equal(fixture->warnings, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(lines_are_live_and_each_attempt_has_its_own_file),
        TEST(a_growing_segment_replaces_its_file_and_never_changes_it),
        TEST(a_long_run_keeps_its_first_and_latest_segments),
        TEST(a_log_that_cannot_be_written_warns_once_and_catches_up),
        TEST(a_writer_that_hangs_holds_nothing_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
