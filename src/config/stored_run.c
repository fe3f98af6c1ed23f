#include "config/stored_run.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "config/recipe.h"

bool folder_is_run(const char *folder) {
    return folder_has(folder, "recipe.yaml") &&
           (folder_has(folder, "checkpoints") || !folder_has(folder, "config.json"));
}

bool stored_run_read(Entries *entries, const char *folder, Source source, Error *error) {
    char *path = string_format("%s/recipe.yaml", folder), *text = text_read(path, 1 << 20, error);
    const bool ok = text &&
                    (strncmp(text, RUN_RECIPE_HEADING, strlen(RUN_RECIPE_HEADING)) == 0 ||
                     fail_input(error, "%s is not a run's recipe: Moxie did not write it", path)) &&
                    entries_add_yaml(entries, text, path, "", source, error) &&
                    settings_check_version(entries, "recipe", RECIPE_VERSION, error);
    free(text);
    free(path);
    return ok;
}
