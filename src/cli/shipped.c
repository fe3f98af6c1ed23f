// The commands that list and show what is shipped: recipes, and hardware profiles.
#include "config/shipped.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/text.h"
#include "cli/manual.h"
#include "cli/outputs.h"
#include "tools/plan/local.h"

// Each file's first line is a comment that says what it is.
static void list(const ShippedFile *files) {
    for (; files->name; files++)
        printf("%-24s%.*s\n", files->name, (int)strcspn(files->text + 2, "\n"), files->text + 2);
}

static bool show(const ShippedFile *files, const char *kind, const char *name, Error *error) {
    const ShippedFile *file = shipped_find(files, name);
    if (file)
        fputs(file->text, stdout);
    else
        shipped_report_missing(files, kind, name, error);
    return file;
}

static bool show_resolved(const Draft *draft, const Notes *notes, Error *error) {
    Recipe recipe;
    const bool ok = draft_load(draft, &recipe, notes, error);
    char *text = ok ? recipe_to_yaml(&recipe) : NULL;
    if (ok)
        fputs(text, stdout);
    free(text);
    recipe_free(&recipe);
    return ok;
}

static int run_recipes(Console *console, int count, char **arguments) {
    Option resolved = {"--resolved", OPTION_FLAG};
    Draft draft;
    Error error;
    bool ok = arguments_parse(&draft, &resolved, 1, count, arguments, &error);
    if (ok && (resolved.value || draft.overrides.count ||
               (draft.name && !shipped_find(SHIPPED_RECIPES, draft.name))))
        ok = show_resolved(&draft, &console->notes, &error);
    else if (ok && draft.name)
        ok = show(SHIPPED_RECIPES, "shipped recipe", draft.name, &error);
    else if (ok)
        list(SHIPPED_RECIPES);
    draft_free(&draft);
    return ok && output_flush(&error) ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command RECIPES_COMMAND = {
    .name = "recipes",
    .run = run_recipes,
    .usage = "[RECIPE] [key=value ...] [--resolved]",
    .summary = "List the shipped recipes, or show one",
    .details = "\nWith --resolved, with settings, or for a file of your own, it shows every "
               "setting, with\n"
               "those of the recipes that it extends.\n",
};

static void list_own_profiles(void) {
    char *folder = hardware_folder();
    StringList names = {0};
    if (folder && folder_list(folder, &names, &(Error){0})) {
        for (size_t i = 0; i < names.count; i++) {
            const char *name = names.items[i], *dot = strrchr(name, '.');
            if (dot && strcmp(dot, ".yaml") == 0)
                result_line("%-23.*s %s/%s", (int)(dot - name), name, folder, name);
        }
    }
    string_list_free(&names);
    free(folder);
}

static bool show_profile(const char *name, Error *error) {
    char *path = path_is_file(name) ? string_copy(name) : hardware_own_file(name);
    Hardware checked = {0};
    char *text =
        path && hardware_read(&checked, path, NULL, error) ? text_read(path, 1 << 20, error) : NULL;
    hardware_free(&checked);
    const bool ok =
        path ? text != NULL
        : strcmp(name, LOCAL_HARDWARE) == 0
            ? fail_input(error, "this machine has no profile yet; `moxie machine --save` makes it")
            : show(SHIPPED_HARDWARE, "hardware profile", name, error);
    if (text)
        fputs(text, stdout);
    free(text);
    free(path);
    return ok;
}

static int run_hardware(Console *console, int count, char **arguments) {
    Error error;
    bool ok = true;
    if (count > 1 || (count && arguments[0][0] == '-' && strcmp(arguments[0], "--keys") != 0)) {
        ok = fail_input(&error, "usage: moxie hardware %s", HARDWARE_COMMAND.usage);
    } else if (!count) {
        list(SHIPPED_HARDWARE);
        list_own_profiles();
    } else if (arguments[0][0] == '-') {
        for (const Setting *s = HARDWARE_SETTINGS; s->key; s++)
            print_setting(s, false);
    } else {
        ok = show_profile(arguments[0], &error);
    }
    return ok && output_flush(&error) ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command HARDWARE_COMMAND = {
    .name = "hardware",
    .run = run_hardware,
    .usage = "[NAME | --keys]",
    .summary = "List the hardware profiles, show one, or list their keys",
    .details = "\nYour own is a YAML file: give its path to --hardware, or keep it as\n"
               "~/.config/moxie/hardware/NAME.yaml. It may begin with `extends: NAME`.\n",
};
