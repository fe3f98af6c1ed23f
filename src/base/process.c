#include "base/process.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"

char *own_program(void) {
    return path_absolute("/proc/self/exe");
}

char *shell_word(const char *text) {
    static const char PLAIN[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
    if (*text && !text[strspn(text, PLAIN)])
        return string_copy(text);
    char *word = allocate(strlen(text) * 4 + 3, 1), *end = word;
    *end++ = '\'';
    for (; *text; text++) {
        if (*text == '\'')
            end = stpcpy(end, "'\\''");
        else
            *end++ = *text;
    }
    *end = '\'';
    return word;
}

char *shell_command(const StringList *words) {
    StringList quoted = {0};
    for (size_t i = 0; i < words->count; i++) {
        char *word = shell_word(words->items[i]);
        // A bare a=b would be an assignment, not a program.
        const bool assigns = i == 0 && *word != '\'' && strchr(word, '=');
        string_list_take(&quoted, string_format(assigns ? "'%s'" : "%s", word));
        free(word);
    }
    char *command = string_list_join(&quoted, " ");
    string_list_free(&quoted);
    return command;
}

int shell_status(int wait_status) {
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

static char *read_back(int fd) {
    const int64_t size = max_i64(lseek(fd, 0, SEEK_END), 0);
    char *text = allocate((size_t)size + 1, 1);
    file_read_at(fd, "", 0, text, size, &(Error){0});
    return text;
}

static bool spawn_and_wait(const char *const *words, const int *streams, int *status,
                           Error *error) {
    posix_spawn_file_actions_t actions;
    REQUIRE(posix_spawn_file_actions_init(&actions) == 0);
    for (int i = 0; i < 3; i++)
        REQUIRE(posix_spawn_file_actions_adddup2(&actions, streams[i], i) == 0);
    pid_t child;
    const int problem =
        posix_spawnp(&child, words[0], &actions, NULL, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (problem)
        return fail_run(error, "cannot run %s: %s", words[0],
                        problem == ENOENT ? "there is no such program" : strerror(problem));
    while (waitpid(child, status, 0) < 0) {
        if (errno != EINTR)
            return fail_run(error, "cannot wait for %s: %s", words[0], strerror(errno));
    }
    *status = shell_status(*status);
    return true;
}

// Files in memory, unlike pipes, never fill, so neither side waits for the other.
bool process_run(const char *const *words, const char *input, Finished *finished, Error *error) {
    int streams[3];
    bool ok = true;
    for (int i = 0; i < 3; i++) {
        streams[i] = memfd_create("stream", MFD_CLOEXEC);
        if (streams[i] < 0)
            ok = fail_run(error, "cannot run %s: %s", words[0], strerror(errno));
    }
    *finished = (Finished){.status = EXIT_FAILURE};
    ok = ok &&
         (!input ||
          file_write_at(streams[0], "its input", 0, input, (int64_t)strlen(input), error)) &&
         spawn_and_wait(words, streams, &finished->status, error);
    finished->output = read_back(streams[1]);
    finished->notes = read_back(streams[2]);
    for (int i = 0; i < 3; i++) {
        if (streams[i] >= 0)
            close(streams[i]);
    }
    return ok;
}

void finished_free(Finished *finished) {
    free(finished->output);
    free(finished->notes);
    *finished = (Finished){0};
}
