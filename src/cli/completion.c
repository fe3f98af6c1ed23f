// What a shell may offer for a word. The options are those that a command's help shows.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "cli/manual.h"
#include "config/shipped.h"

// `head` is the "key=" before the word, or empty.
static void offer(const char *typed, const char *head, const char *word, size_t length) {
    char *whole = string_format("%s%.*s", head, (int)length, word);
    if (starts_with(whole, typed))
        puts(whole);
    free(whole);
}

static void offer_shipped(const char *typed, const char *head, const ShippedFile *files) {
    for (; files->name; files++)
        offer(typed, head, files->name, strlen(files->name));
}

static void offer_values(const char *typed, const char *head, const Setting *s) {
    const char *choices = s->kind == SETTING_FLAG ? "true|false" : s->choices;
    while (choices && *choices) {
        const size_t length = strcspn(choices, "|");
        offer(typed, head, choices, length);
        choices += length + (choices[length] == '|');
    }
    if (strcmp(s->key, "model.config") == 0)
        offer_shipped(typed, head, SHIPPED_PRESETS);
    if (strcmp(s->key, "cluster.hardware") == 0)
        offer_shipped(typed, head, SHIPPED_HARDWARE);
}

// Each word that follows `lead` in the text, once. The word begins with the last `kept` characters
// of that.
static void offer_mentions(const char *typed, const char *text, const char *lead, size_t kept) {
    StringList seen = {0};
    while ((text = strstr(text, lead))) {
        text += strlen(lead);
        const size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyz-");
        char *word = strndup(text - kept, length + kept);
        bool is_new = length;
        for (size_t i = 0; i < seen.count; i++)
            is_new &= strcmp(seen.items[i], word) != 0;
        if (is_new)
            offer(typed, "", word, strlen(word));
        string_list_take(&seen, word);
    }
    string_list_free(&seen);
}

static void offer_commands(const char *typed) {
    for (const Command *const *command = COMMANDS; *command; command++)
        offer(typed, "", (*command)->name, strlen((*command)->name));
}

// An empty word gets no keys: there are hundreds.
static void offer_arguments(const char *typed, const Command *command, bool is_first) {
    if (is_first && command == &HELP_COMMAND) {
        offer_commands(typed);
        offer(typed, "", "settings", strlen("settings"));
    }
    if (is_first && command == &VERIFY_COMMAND)
        offer_mentions(typed, command->details, "  moxie verify ", 0);
    if (is_first && command == &HARDWARE_COMMAND)
        offer_shipped(typed, "", SHIPPED_HARDWARE);
    if (is_first && (strstr(command->usage, "RECIPE") || command == &RECIPES_COMMAND)) {
        offer_shipped(typed, "", SHIPPED_RECIPES);
        offer_shipped(typed, "", SHIPPED_PRESETS);
    }
    for (const Setting *s = SETTINGS; *typed && strstr(command->usage, "key=") && s->key; s++) {
        char *head = string_format("%s=", s->key);
        if (starts_with(typed, head))
            offer_values(typed, head, s);
        else
            offer(typed, head, "", 0);
        free(head);
    }
}

void print_completions(int count, char **words) {
    const char *typed = count ? words[count - 1] : "";
    const Command *command = count > 1 ? command_find(words[0], &(Error){0}) : NULL;
    const char *before = command ? words[count - 2] : "";
    if (count <= 1) {
        offer_commands(typed);
    } else if (strcmp(before, "--hardware") == 0) {
        offer_shipped(typed, "", SHIPPED_HARDWARE);
    } else if (strcmp(before, "--target") == 0) {
        offer_values(typed, "", setting_find(SETTINGS, "launch.target"));
    } else if (command && *typed == '-') {
        char *help = string_format("%s %s --help", command->usage, command->details);
        offer_mentions(typed, help, "--", 2);
        free(help);
    } else if (command) {
        offer_arguments(typed, command, count == 2);
    }
}
