#include "cli/outputs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/text.h"

static bool check_existing(const char *path, const char *heading, Error *error) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0)
        return true;
    char *text = text_read(path, 1 << 20, &(Error){0});
    const bool ours = text && strncmp(text, heading, strlen(heading)) == 0;
    free(text);
    return ours ||
           fail_input(error, "%s is a file that Moxie did not write; remove it, or choose another",
                      path);
}

bool output_check(const char *path, const char *heading, Error *error) {
    if (!path)
        return true;
    char *whole = path_absolute(path);
    AtomicFile trial = {.fd = -1};
    const bool ok = check_existing(whole, heading, error) && atomic_file_open(&trial, whole, error);
    atomic_file_close(&trial);
    free(whole);
    return ok;
}

bool output_write(const char *path, const char *text, Error *error) {
    char *whole = path_absolute(path);
    const bool ok = file_replace(whole, text, error);
    free(whole);
    return ok;
}

bool output_recipe(const char *path, const Recipe *recipe, const char *comment, Error *error) {
    char *yaml = recipe_to_short_yaml(recipe),
         *text = string_format(RECIPE_HEADING "%s\n%s", comment, yaml);
    const bool ok = !path || output_write(path, text, error);
    if (!path)
        fputs(text, stdout);
    free(text);
    free(yaml);
    return ok;
}

bool output_flush(Error *error) {
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           fail_run(error, "cannot write to standard output: %s", strerror(errno));
}
