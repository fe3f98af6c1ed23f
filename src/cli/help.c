#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/nearest.h"
#include "base/text.h"
#include "cli/manual.h"
#include "config/model_source.h"
#include "config/shipped.h"

const Command *const COMMANDS[] = {
    &TRAIN_COMMAND,
    &PROBE_COMMAND,
    &EVAL_COMMAND,
    &GENERATE_COMMAND,
    &METRICS_COMMAND,
    &REPORT_COMMAND,
    &EXPORT_COMMAND,
    &DATA_COMMAND,
    &TOKENIZE_COMMAND,
    &PLAN_COMMAND,
    &PROXY_COMMAND,
    &LAUNCH_COMMAND,
    &VERIFY_COMMAND,
    &NODE_COMMAND,
    &RECIPES_COMMAND,
    &HARDWARE_COMMAND,
    &MACHINE_COMMAND,
    &HELP_COMMAND,
    NULL,
};

const char RECIPE_HELP[] =
    "RECIPE is a YAML file or a shipped recipe. Each key=value overrides it, and the last one\n"
    "wins. `moxie help settings` lists the keys. For example:\n\n"
    "  moxie train tiny data.path=book.txt out=runs/book\n"
    "  mpirun -n 4 moxie train tiny data.path=book.txt parallel.pp=2 parallel.ep=2\n"
    "  moxie plan deepseek-v3-gb300\n"
    "  moxie proxy glm-5.2 --parameters 100M --out small.yaml\n";
const char STATUS_HELP[] = "0 done, 2 bad input, 128 + N stopped by signal N, 1 any other failure.";

const Command *command_find(const char *name, Error *error) {
    Nearest nearest = {.typed = name};
    for (const Command *const *command = COMMANDS; *command; command++) {
        if (strcmp((*command)->name, name) == 0)
            return *command;
        nearest_offer(&nearest, (*command)->name);
    }
    if (nearest.best)
        error_set(error, ERROR_INPUT, "unknown command '%s'; did you mean %s?", name, nearest.best);
    else
        error_set(error, ERROR_INPUT, "unknown command '%s'; `moxie --help` lists the commands",
                  name);
    return NULL;
}

static void print_names(const char *title, const ShippedFile *files) {
    printf("%s:", title);
    for (; files->name; files++)
        printf(" %s", files->name);
    putchar('\n');
}

void print_help(const Command *command) {
    if (command) {
        printf("usage: moxie %s %s\n\n%s.\n%s", command->name, command->usage, command->summary,
               command->details);
        return;
    }
    puts("Moxie trains models of the GLM-5 and DeepSeek-V3 family.\n\n"
         "usage: moxie COMMAND [RECIPE] [key=value ...]\n"
         "       moxie --help | --version\n");
    for (const Command *const *each = COMMANDS; *each; each++)
        printf("  %-10s%s\n", (*each)->name, (*each)->summary);
    printf("\n%s\n", RECIPE_HELP);
    print_names("Shipped recipes", SHIPPED_RECIPES);
    print_names("Hardware", SHIPPED_HARDWARE);
    print_names("Presets for model.config", SHIPPED_PRESETS);
    printf("\nExit status: %s\n", STATUS_HELP);
}

static char *setting_default(const Setting *s) {
    const char *fallback = s->fallback ? s->fallback : "";
    return string_format("%.*s%s", (int)strcspn(fallback, "|"), fallback,
                         s->kind == SETTING_FIXED ? " only" : "");
}

char *setting_heading(const Setting *s) {
    char *fallback = setting_default(s),
         *heading = string_format("%s%s%s", s->key, *fallback ? " = " : "", fallback);
    free(fallback);
    return heading;
}

char *setting_meaning(const Setting *s) {
    char *meaning =
        s->choices ? string_format("%s (%s)", s->help, s->choices) : string_copy(s->help);
    for (char *bar; (bar = strchr(meaning + strlen(s->help), '|'));)
        *bar = '/';
    return meaning;
}

void print_setting(const Setting *s, bool markdown) {
    char *start = markdown ? setting_default(s) : setting_heading(s), *meaning = setting_meaning(s);
    if (markdown)
        printf("| `%s` | %s | %s | %s |\n", s->key, start, meaning,
               s->flags & MAY_CHANGE ? "yes" : "");
    else
        printf("%s\n    %s\n", start, meaning);
    free(meaning);
    free(start);
}

static void print_settings(bool markdown) {
    if (markdown)
        puts("| Key | Default | Meaning | May change on resume |\n|---|---|---|---|");
    for (const Setting *s = SETTINGS; s->key; s++)
        print_setting(s, markdown);
    printf("\nOther keys of a config.json are carried along. A recipe may have these too:");
    for (const char *const *key = INERT_MODEL_KEYS; *key; key++)
        printf(" `%s`%c", *key, key[1] ? ',' : '.');
    putchar('\n');
}

static int run_help(Console *console, int count, char **arguments) {
    Error error;
    if (count && strcmp(arguments[0], "--complete") == 0) {
        print_completions(count - 1, arguments + 1);
        return EXIT_SUCCESS;
    }
    if (count == 1 && strcmp(arguments[0], "--man") == 0) {
        print_man_page();
        return EXIT_SUCCESS;
    }
    const bool settings = count > 0 && strcmp(arguments[0], "settings") == 0;
    const bool markdown = settings && count > 1 && strcmp(arguments[1], "--markdown") == 0;
    if (count > 1 + markdown) {
        error_set(&error, ERROR_INPUT, "usage: moxie help %s", HELP_COMMAND.usage);
        return console_fail(console, &error);
    }
    if (settings) {
        print_settings(markdown);
        return EXIT_SUCCESS;
    }
    const Command *command = count ? command_find(arguments[0], &error) : NULL;
    if (count && !command)
        return console_fail(console, &error);
    print_help(command);
    return EXIT_SUCCESS;
}

const Command HELP_COMMAND = {
    .name = "help",
    .run = run_help,
    .usage = "[COMMAND | settings [--markdown] | --man | --complete WORD ...]",
    .summary = "Describe a command, or list every setting",
    .details =
        "\n--man prints the man page, and --complete what a shell may offer for the last word.\n",
};
