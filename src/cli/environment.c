#include "cli/environment.h"

#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "base/process.h"
#include "base/text.h"
#include "config/variables.h"

// When `moxie launch` submits a job, it leaves the values of `env` variables that may be secrets
// out of the job's recipe. It passes them in the job's environment instead, with
// PRIVATE_VARIABLE_PREFIX before their names. This adds those variables to the list, without the
// prefix.
static void add_private_variables(StringList *variables) {
    for (char **entry = environ; *entry; entry++) {
        if (!starts_with(*entry, PRIVATE_VARIABLE_PREFIX) || !strchr(*entry, '='))
            continue;
        const char *variable = *entry + strlen(PRIVATE_VARIABLE_PREFIX);
        char *name = string_format("%.*s", (int)strcspn(variable, "="), variable);
        if (!variables_find(variables, name))
            string_list_add(variables, variable);
        free(name);
    }
}

bool set_recipe_env(const Draft *draft) {
    StringList variables = {0};
    bool changed = false;
    const bool ok =
        recipe_read_env(&variables, draft->name, &draft->overrides, draft->resumes, &(Error){0});
    add_private_variables(&variables);
    for (size_t i = 0; ok && i < variables.count; i++) {
        char *value = variables.items[i];
        const char *name = strsep(&value, "="), *before = getenv(name);
        if (!before || strcmp(before, value) != 0)
            changed |= setenv(name, value, true) == 0;
    }
    string_list_free(&variables);
    return changed;
}

void restart_with_recipe_env(const Draft *draft, int count, char **words, const Notes *notes) {
    if (!set_recipe_env(draft))
        return;
    StringList command = {0};
    string_list_take(&command, executable_path());
    string_list_extend(&command, &(StringList){words, (size_t)count});
    Error error;
    // In secure-execution mode, as for a setuid program, libc unsets some variables on each exec.
    // The restarted program would find them changed again, and would restart forever.
    if (getauxval(AT_SECURE))
        error_set(&error, ERROR_RUN, "this program runs with elevated privileges");
    else
        process_exec(&command, &error); // returns only on failure
    string_list_free(&command);
    note(notes, "the OMP_, GOMP_, LD_ and MALLOC_ variables of `env` were not applied: %s",
         error.message);
}
