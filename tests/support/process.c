#include "support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/host.h"
#include "base/text.h"
#include "engine/comm/bootstrap/sockets.h"

// Adds the test's seed and kernel settings after each moxie command, of which an mpirun line may
// have several. A run that resumes from its recipe.yaml keeps its own seed.
static const char *with_test_settings(const char *command) {
    const char *result = "", *rest = command;
    for (const char *at = command; (at = strstr(at, "moxie ")); at++) {
        const bool makes_run = starts_with(at, "moxie train ") || starts_with(at, "moxie probe ") ||
                               starts_with(at, "moxie launch ");
        if (!makes_run && !starts_with(at, "moxie eval ") && !starts_with(at, "moxie generate "))
            continue;
        const char *end = strchr(at + strlen("moxie "), ' '),
                   *seed = makes_run && !strstr(end, "recipe.yaml") ? seed_setting() : "";
        result = text_of("%s%.*s %s %s", result, (int)(end - rest), rest, seed, kernels_setting());
        rest = end;
    }
    return text_of("%s%s", result, rest);
}

static Process start(const char *program, const char *command) {
    static int started;
    Process process = {.log = text_of("process-%d.log", started++)};
    StringList words = split_words(with_test_settings(command));
    write_text(process.log, "\n");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, process.log, O_WRONLY | O_APPEND, 0);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    assert_int_equal(posix_spawnp(&process.id, program ? program : words.items[0], &actions, NULL,
                                  words.items, environ),
                     0);
    posix_spawn_file_actions_destroy(&actions);
    return process;
}

Process start_command(const char *command) {
    return start(NULL, command);
}

const char *moxie_program(void) {
    const char *other = getenv("MOXIE_PROGRAM");
    return other ? other : MOXIE;
}

Process start_moxie(const char *arguments) {
    return start(moxie_program(), text_of("moxie %s", arguments));
}

Outcome finish(Process process) {
    int status;
    assert_int_equal(waitpid(process.id, &status, 0), process.id);
    return (Outcome){WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status),
                     read_file(process.log, NULL) + 1};
}

const char *run_moxie(int status, const char *format, ...) {
    char arguments[4096];
    va_list rest;
    va_start(rest, format);
    vsnprintf(arguments, sizeof arguments, format, rest);
    va_end(rest);
    const Outcome outcome = finish(start_moxie(arguments));
    CHECK(outcome.status == status, "moxie %s\nexited with %d, not %d:\n%s", arguments,
          outcome.status, status, outcome.output);
    return outcome.output;
}

static int64_t count_lines(const char *path) {
    FILE *file = fopen(path, "r");
    int64_t lines = 0;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; file && (length = getline(&line, &capacity, file)) > 0;)
        lines += line[length - 1] == '\n';
    free(line);
    if (file)
        fclose(file);
    return lines;
}

const char *after_notes(const char *output) {
    while (strncmp(output, "note: ", 6) == 0)
        output = strchr(output, '\n') + 1;
    return output;
}

void wait_for_steps(const char *folder, int64_t steps) {
    const char *path = text_of("%s/metrics.jsonl", folder);
    for (const double start = monotonic_seconds(); count_lines(path) < steps; usleep(500))
        CHECK(monotonic_seconds() - start < 120, "%s never reached %lld steps", folder,
              (long long)steps);
}

Series read_metric(const char *folder, const char *field) {
    const char *path = text_of("%s/metrics.jsonl", folder);
    Series series = {.values = keep(allocate((size_t)count_lines(path), sizeof(double)))};
    char *rest = read_file(path, NULL);
    for (char *line; (line = strsep(&rest, "\n")) && rest;) {
        json_t *record = json_loads(line, JSON_REJECT_DUPLICATES, NULL),
               *value = json_object_get(record, field);
        CHECK(record, "not JSON: %s", line);
        assert_int_equal(json_integer_value(json_object_get(record, "step")), series.count + 1);
        series.values[series.count++] = json_is_number(value) ? json_number_value(value) : NAN;
        json_decref(record);
    }
    return series;
}

void assert_same_metric(const char *folder, const char *other, const char *field) {
    const Series a = read_metric(folder, field), b = read_metric(other, field);
    assert_int_equal(a.count, b.count);
    CHECK(isfinite(a.values[a.count - 1]), "%s has no final %s", folder, field);
    assert_memory_equal(a.values, b.values, (size_t)a.count * sizeof(double));
}

int unused_port(void) {
    Address address = {.v4 = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}};
    assert_int_equal(close(listen_at(&address)), 0);
    return address_port(&address);
}

void write_corpus(const char *path) {
    static const char *const WORDS[] = {"the ",   "router ", "sends ",    "each ",
                                        "token ", "to ",     "experts.\n"};
    FILE *file = fopen(path, "w");
    uint64_t counter = 0;
    for (int i = 0; i < 3000; i++)
        fputs(WORDS[draw(&counter, 0, COUNT_OF(WORDS) - 1)], file);
    fclose(file);
}
