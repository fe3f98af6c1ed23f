// The commands and settings, as help, man and shells show them.
#pragma once

#include "cli/commands.h"

extern const char RECIPE_HELP[], STATUS_HELP[];

// Its key with its default, and its help with its choices. The caller frees them.
char *setting_heading(const Setting *setting);
char *setting_meaning(const Setting *setting);
void print_setting(const Setting *setting, bool markdown);

void print_man_page(void);

// `words` follow the program's name, and the last is being typed.
void print_completions(int count, char **words);
