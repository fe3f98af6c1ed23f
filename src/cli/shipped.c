// `moxie recipes` and `moxie hardware`: list and show recipes and hardware profiles.
#include "config/shipped.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "cli/help.h"
#include "tools/plan/hardware.h"

// Prints each file's name and description. The description is the file's first line, which is a
// YAML comment, without the leading "# ".
static void list(const ShippedFile *files) {
    for (; files->name; files++)
        printf("%-24s%.*s\n", files->name, (int)strcspn(files->text + 2, "\n"), files->text + 2);
}

static bool run_recipes(Invocation *call, Error *error) {
    const Draft *draft = &call->draft;
    const ShippedFile *shipped = draft->name ? shipped_find(SHIPPED_RECIPES, draft->name) : NULL;
    const bool asks_resolved = call->options[0].value;
    if (asks_resolved || draft->overrides.count || (draft->name && !shipped)) {
        if (!draft_load(draft, &call->recipe, call->notes, error))
            return false;
        char *text = recipe_to_yaml(&call->recipe);
        fputs(text, stdout);
        free(text);
    } else if (shipped) {
        fputs(shipped->text, stdout);
    } else {
        list(SHIPPED_RECIPES);
    }
    return true;
}

const Command RECIPES_COMMAND = {
    .name = "recipes",
    .summary = "List the built-in recipes, or show one",
    .flags = TAKES_RECIPE,
    .options = {{"--resolved", NULL,
                 "show every setting, including defaults and inherited values; implied by a file "
                 "of your own or by key=value"}},
    .run = run_recipes,
};

static void list_user_profiles(void) {
    char *folder = hardware_folder();
    StringList names = {0};
    if (folder && folder_list(folder, &names, &(Error){0})) {
        for (size_t i = 0; i < names.count; i++) {
            const char *name = names.items[i], *dot = strrchr(name, '.');
            if (ends_with(name, ".yaml"))
                result_line("%-23.*s %s/%s", (int)(dot - name), name, folder, name);
        }
    }
    string_list_free(&names);
    free(folder);
}

static bool show_shipped_profile(const char *name, Error *error) {
    if (strcmp(name, LOCAL_HARDWARE) == 0)
        return fail_input(error,
                          "this machine has no profile yet; `moxie machine --save` makes it");
    const ShippedFile *file = shipped_find(SHIPPED_HARDWARE, name);
    if (file)
        fputs(file->text, stdout);
    else
        shipped_report_missing(SHIPPED_HARDWARE, "hardware profile", name, error);
    return file;
}

static bool show_profile(const char *name, Error *error) {
    char *path = path_is_file(name) ? string_copy(name) : hardware_user_file(name);
    if (!path)
        return show_shipped_profile(name, error);
    Hardware checked = {0};
    char *text =
        hardware_read(&checked, path, NULL, error) ? text_read(path, 1 << 20, error) : NULL;
    const bool ok = text;
    if (ok)
        fputs(text, stdout);
    hardware_free(&checked);
    free(text);
    free(path);
    return ok;
}

static bool run_hardware(Invocation *call, Error *error) {
    const bool lists_keys = call->options[0].value;
    if (call->operands.count)
        return lists_keys ? fail_input(error, "give a profile's name or --keys, not both")
                          : show_profile(call->operands.items[0], error);
    if (lists_keys) {
        for (const Setting *s = HARDWARE_SETTINGS; s->key; s++)
            print_setting(s);
    } else {
        list(SHIPPED_HARDWARE);
        list_user_profiles();
    }
    return true;
}

const Command HARDWARE_COMMAND = {
    .name = "hardware",
    .usage = "[NAME]",
    .summary = "List the hardware profiles, or show one",
    .details = "To add a profile, write a YAML file, which may begin with `extends: NAME`. Pass "
               "its path to --hardware, or save it as ~/.config/moxie/hardware/NAME.yaml.",
    .operands = {0, 1},
    .options = {{"--keys", NULL, "list the keys that a profile can have"}},
    .run = run_hardware,
};
