#include "cli/arguments.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/nearest.h"
#include "base/text.h"

static bool take_value(Draft *draft, Option *option, const char *value, Error *error) {
    if (option->kind == OPTION_VALUE && !*value)
        return fail_input(error, "%s needs a value", option->name);
    if (option->kind != OPTION_FILE && option->value && !option->key)
        return fail_input(error, "%s is given twice", option->name);
    option->value = value;
    if (option->key)
        draft_set(draft, "%s=%s", option->key, value);
    return true;
}

// Takes the option at `*next`, and moves past its value.
static bool read_option(Draft *draft, Option *options, size_t option_count, int count,
                        char **arguments, int *next, Error *error) {
    const char *argument = arguments[*next];
    const size_t length = strcspn(argument, "=");
    for (size_t i = 0; i < option_count; i++) {
        if (strlen(options[i].name) != length || strncmp(options[i].name, argument, length) != 0)
            continue;
        if (options[i].kind == OPTION_FLAG) {
            options[i].value = argument;
            return !argument[length] || fail_input(error, "%s takes no value", options[i].name);
        }
        if (!argument[length] && *next + 1 == count)
            return fail_input(error, "%s needs a value", argument);
        return take_value(draft, &options[i],
                          argument[length] ? argument + length + 1 : arguments[++*next], error);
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

bool arguments_parse(Draft *draft, Option *options, size_t option_count, int count,
                     char **arguments, Error *error) {
    *draft = (Draft){0};
    for (int i = 0; i < count; i++) {
        const char *argument = arguments[i];
        if (argument[0] == '-') {
            if (!read_option(draft, options, option_count, count, arguments, &i, error))
                return false;
        } else if (strchr(argument, '=') &&
                   (draft->name || !path_exists(argument))) { // runs/lr=3/recipe.yaml is a file
            draft_set(draft, "%s", argument);
        } else if (draft->name) {
            return fail_input(
                error,
                "expected one recipe and then key=value settings, but got both '%s' and '%s'",
                draft->name, argument);
        } else {
            draft->name = argument;
        }
    }
    for (size_t i = 0; i < option_count; i++) {
        if (options[i].kind == OPTION_FILE && (!options[i].value || !*options[i].value))
            return fail_input(error, "%s FILE is required", options[i].name);
    }
    return true;
}

bool arguments_read(Recipe *recipe, Option *options, size_t option_count, int count,
                    char **arguments, const Notes *notes, Error *error) {
    *recipe = (Recipe){0};
    Draft draft;
    const bool ok = arguments_parse(&draft, options, option_count, count, arguments, error) &&
                    draft_load(&draft, recipe, notes, error);
    draft_free(&draft);
    return ok;
}

bool option_integer(const Option *option, int64_t least, int64_t most, int64_t *value,
                    Error *error) {
    if (!option->value ||
        (text_to_integer(option->value, value) && *value >= least && *value <= most))
        return true;
    if (most > INT32_MAX) // such a limit is of no interest
        return fail_input(error, "%s needs a whole number from %lld, not '%s'", option->name,
                          (long long)least, option->value);
    return fail_input(error, "%s must be a whole number from %lld to %lld, not '%s'", option->name,
                      (long long)least, (long long)most, option->value);
}
