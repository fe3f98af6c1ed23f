#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/build.h"
#include "cli/manual.h"

// In roff a backslash escapes, a line's first . or ' is a request, and a plain - is a hyphen.
static void print_text(const char *text) {
    for (const char *c = text; *c; c++) {
        if ((c == text || c[-1] == '\n') && (*c == '.' || *c == '\''))
            fputs("\\&", stdout);
        if (*c == '\\' || *c == '-')
            fputs(*c == '-' ? "\\-" : "\\e", stdout);
        else
            putchar(*c);
        if (*c == '/') // a long list of choices may be broken here
            fputs("\\:", stdout);
    }
    if (*text && text[strlen(text) - 1] != '\n')
        putchar('\n');
}

static void print_command(const Command *command) {
    printf(".SS %s\n.B moxie %s\n", command->name, command->name);
    print_text(command->usage);
    puts(".PP");
    print_text(command->summary);
    puts(".nf");
    print_text(command->details);
    puts(".fi");
}

static void print_key(const Setting *s) {
    char *heading = setting_heading(s), *meaning = setting_meaning(s);
    puts(".TP\n.B");
    print_text(heading);
    print_text(meaning);
    free(meaning);
    free(heading);
}

void print_man_page(void) {
    printf(".TH MOXIE 1 \"\" \"Moxie %s\"\n.nh\n.ad l\n", build_version());
    puts(".SH NAME\nmoxie \\- train models of the GLM\\-5 and DeepSeek\\-V3 family\n"
         ".SH SYNOPSIS\n.B moxie\nCOMMAND [RECIPE] [key=value ...]\n.SH DESCRIPTION\n.nf");
    print_text(RECIPE_HELP);
    puts(".fi\n.SH COMMANDS");
    for (const Command *const *command = COMMANDS; *command; command++)
        print_command(*command);
    puts(".SH SETTINGS");
    for (const Setting *s = SETTINGS; s->key; s++)
        print_key(s);
    puts(".SH EXIT STATUS");
    print_text(STATUS_HELP);
    puts(".SH FILES\nUnder the prefix that Moxie is installed in:\n"
         ".TP\n.I share/doc/moxie/README.md\nThe first page of the manual.\n"
         ".TP\n.I share/moxie/\nCopies of the built\\-in recipes, presets and hardware profiles.");
}
