#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "cli/commands.h"

// Takes the option at `*next`, and moves past its value.
static bool read_option(Option *options, size_t option_count, int count, char **arguments,
                        int *next, Error *error) {
    const char *argument = arguments[*next];
    const size_t length = strcspn(argument, "=");
    for (size_t i = 0; i < option_count; i++) {
        if (strlen(options[i].name) != length || strncmp(options[i].name, argument, length) != 0)
            continue;
        if (options[i].is_flag) {
            options[i].value = argument;
            return !argument[length] || fail_input(error, "%s takes no value", options[i].name);
        }
        if (!argument[length] && *next + 1 == count)
            return fail_input(error, "%s needs a value", argument);
        options[i].value = argument[length] ? argument + length + 1 : arguments[++*next];
        return true;
    }
    char *name = string_format("%.*s", (int)length, argument);
    Nearest nearest = {.typed = name + strspn(name, "-")};
    for (size_t i = 0; i < option_count; i++)
        nearest_offer(&nearest, options[i].name + 2);
    const bool is_option = nearest.best;
    for (const Setting *s = SETTINGS; !is_option && s->key; s++)
        nearest_offer(&nearest, s->key);
    if (nearest.best)
        error_set(error, ERROR_INPUT, "unknown option %s; did you mean %s%s%s?", name,
                  is_option ? "--" : "", nearest.best, is_option ? "" : "=VALUE");
    else
        error_set(error, ERROR_INPUT, "unknown option %s; settings are written key=value", name);
    free(name);
    return false;
}

bool arguments_read(Recipe *recipe, Option *options, size_t option_count, int count,
                    char **arguments, const Notes *notes, Error *error) {
    *recipe = (Recipe){0};
    const char *name = NULL, **overrides = allocate((size_t)count, sizeof *overrides);
    size_t override_count = 0;
    bool ok = true;
    for (int i = 0; ok && i < count; i++) {
        const char *argument = arguments[i];
        if (argument[0] == '-')
            ok = read_option(options, option_count, count, arguments, &i, error);
        else if (strchr(argument, '=') &&
                 (name || !path_exists(argument))) // runs/lr=3/recipe.yaml is a file
            overrides[override_count++] = argument;
        else if (name)
            ok = fail_input(
                error,
                "expected one recipe and then key=value settings, but got both '%s' and '%s'", name,
                argument);
        else
            name = argument;
    }
    for (size_t i = 0; ok && i < option_count; i++) {
        if (!options[i].is_flag && (!options[i].value || !*options[i].value))
            ok = fail_input(error, "%s FILE is required", options[i].name);
    }
    ok = ok && recipe_load(recipe, name, overrides, override_count, notes, error);
    free(overrides);
    return ok;
}
