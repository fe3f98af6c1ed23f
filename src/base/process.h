// Other programs: running them, and writing down how to.
#pragma once

#include <signal.h>

#include "base/util.h"

enum { EXIT_BAD_INPUT = 2, EXIT_STOPPED = 128 + SIGTERM }; // beside EXIT_SUCCESS and EXIT_FAILURE

// The absolute path of this program. The caller frees it.
char *own_program(void);

// One word for a POSIX shell, whatever the text holds. The caller frees it.
char *shell_word(const char *text);

// The same for each, with spaces between.
char *shell_command(const StringList *words);

typedef struct {
    int status;           // as a shell gives it: 128 + N if signal N ended it
    char *output, *notes; // its standard output and error
} Finished;

// Runs a program from PATH, with no shell, and waits. `words` ends with NULL. `input`, which may be
// NULL, reaches no disk. Fails only if it cannot be started. Free `finished` in any case.
bool process_run(const char *const *words, const char *input, Finished *finished, Error *error);
void finished_free(Finished *finished);

// From what waitpid() gives.
int shell_status(int wait_status);
