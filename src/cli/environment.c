#include "cli/environment.h"

#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "base/process.h"
#include "base/text.h"
#include "config/variables.h"
#include "run/recipe/load.h"
#include "tools/launch/command.h"
#include "tools/launch/node/spawn.h"

// A batch job's recipe lacks its private variables, which come with the job's environment.
static void add_carried_variables(StringList *variables) {
    for (char **entry = environ; *entry; entry++) {
        if (!starts_with(*entry, CARRIED_PREFIX) || !strchr(*entry, '='))
            continue;
        const char *variable = *entry + strlen(CARRIED_PREFIX);
        char *name = string_format("%.*s", (int)strcspn(variable, "="), variable);
        if (!variables_find(variables, name))
            string_list_take(variables, string_copy(variable));
        free(name);
    }
}

bool set_recipe_env(const Draft *draft) {
    StringList variables = {0};
    bool changed = false;
    const bool ok =
        recipe_read_env(&variables, draft->name, &draft->overrides, draft->resumes, &(Error){0});
    add_carried_variables(&variables);
    for (size_t i = 0; ok && i < variables.count; i++) {
        char *value = variables.items[i];
        const char *name = strsep(&value, "="), *before = getenv(name);
        if (!before || strcmp(before, value) != 0)
            changed |= setenv(name, value, true) == 0;
    }
    string_list_free(&variables);
    return changed;
}

static bool start_anew(const Command *command, int count, char **arguments, Error *error) {
    // The C library would take some variables out again, and this would never end.
    if (getauxval(AT_SECURE))
        return fail_run(error, "this program has privileges of its own");
    char *program = own_program();
    StringList words = command_for(program, command->name, &(Draft){0}),
               environment = environment_inherit(NULL);
    for (int i = 0; i < count; i++)
        string_list_take(&words, string_copy(arguments[i]));
    become(&words, &environment, error);
    string_list_free(&environment);
    string_list_free(&words);
    free(program);
    return false;
}

void start_with_recipe_env(Console *console, const Command *command, Option *options,
                           size_t option_count, int count, char **arguments) {
    Draft draft;
    Error error;
    const bool parsed = arguments_parse(&draft, options, option_count, count, arguments, &error);
    draft.resumes = command == &TRAIN_COMMAND;
    if (parsed && set_recipe_env(&draft) && !start_anew(command, count, arguments, &error))
        note(&console->notes,
             "the OMP_, GOMP_, LD_ and MALLOC_ variables of `env` are not in force: %s",
             error.message);
    draft_free(&draft);
}
