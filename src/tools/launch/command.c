#include "tools/launch/command.h"

#include <stdlib.h>
#include <string.h>

#include "config/shipped.h"

// Returns whether `key` is a launch.*, slurm.* or gke.* key that `command` ignores. `moxie node`
// uses a few of them, and `moxie train` uses none.
static bool is_unused_key(const char *key, const char *command) {
    if (!name_in_section(key, "launch") && !name_in_section(key, "slurm") &&
        !name_in_section(key, "gke"))
        return false;
    const Setting *setting = setting_find(SETTINGS, key);
    return !(setting && setting->flags & FOR_NODES && strcmp(command, "node") == 0);
}

void note_unused_keys(const Recipe *recipe, const char *command, const Notes *notes) {
    for (const Setting *s = SETTINGS; s->key; s++) {
        if (is_unused_key(s->key, command) && recipe_set_on_command_line(recipe, s->key))
            note(notes, "%s has no effect on moxie %s; it is for moxie launch", s->key, command);
    }
}

StringList command_for(const char *program, const char *command, const Draft *draft) {
    StringList words = {0};
    string_list_add(&words, program);
    string_list_add(&words, command);
    if (draft->name)
        string_list_add(&words, draft->name);
    for (size_t i = 0; i < draft->overrides.count; i++) {
        const char *setting = draft->overrides.items[i];
        char *key = string_format("%.*s", (int)strcspn(setting, "="), setting);
        if (!is_unused_key(key, command))
            string_list_add(&words, setting);
        free(key);
    }
    return words;
}

bool mpirun_command(StringList *words, const Mpirun *mpirun, int ranks, Error *error) {
    if (!mpirun)
        return fail_input(error,
                          "%d ranks on CPUs need MPI, and this Moxie was built without it; install "
                          "Open MPI (libopenmpi-dev, openmpi-bin) and run make again, or use one "
                          "rank, which takes every core",
                          ranks);
    for (const char *const *word = mpirun->words; *word; word++)
        string_list_add(words, *word);
    string_list_add(words, "-n");
    string_list_take(words, string_format("%d", ranks));
    return true;
}

// The result omits the script's first line, which is a directive for shellcheck.
const char *script_part(const char *name) {
    const ShippedFile *part = shipped_find(SHIPPED_ASSETS, name);
    REQUIRE(part);
    return strchr(part->text, '\n');
}
