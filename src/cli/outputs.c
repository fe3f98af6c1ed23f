#include "cli/outputs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/text.h"

// The last line of a file that is as Moxie wrote it. The caller frees it.
static char *seal_for(const char *text, size_t length) {
    return string_format("# Until this file is edited, --out may replace it (%08x).\n",
                         (unsigned)XXH3_64bits(text, length));
}

static bool is_sealed(const char *text) {
    const char *last = memrchr(text, '\n', strlen(text) - (*text != '\0'));
    char *seal = last ? seal_for(text, (size_t)(last + 1 - text)) : NULL;
    const bool sealed = seal && strcmp(seal, last + 1) == 0;
    free(seal);
    return sealed;
}

static bool check_existing(const char *path, Error *error) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0)
        return true;
    char *text = text_read(path, 1 << 20, &(Error){0});
    const bool ours = text && is_sealed(text);
    free(text);
    return ours ||
           fail_input(error, "%s holds what Moxie did not write; remove it, or choose another file",
                      path);
}

bool output_check(const char *path, Error *error) {
    if (!path)
        return true;
    if (strcmp(path, "-") == 0)
        return fail_input(error, "--out needs a file; write ./- for one of that name");
    char *whole = path_absolute(path);
    AtomicFile trial = {.fd = -1};
    const bool ok = check_existing(whole, error) && atomic_file_open(&trial, whole, error);
    atomic_file_close(&trial);
    free(whole);
    return ok;
}

bool output_write(const char *path, const char *comment, const char *yaml, Error *error) {
    char *text = comment ? string_format("# %s\n%s", comment, yaml) : string_copy(yaml),
         *seal = seal_for(text, strlen(text)), *sealed = string_format("%s%s", text, seal),
         *whole = path ? path_absolute(path) : NULL;
    const bool ok = !path || file_replace(whole, sealed, error);
    if (!path)
        fputs(text, stdout);
    free(whole);
    free(sealed);
    free(seal);
    free(text);
    return ok;
}

bool output_recipe(const char *path, const char *comment, const Recipe *recipe, Error *error) {
    char *yaml = recipe_to_short_yaml(recipe);
    const bool ok = output_write(path, comment, yaml, error);
    free(yaml);
    return ok;
}

bool output_flush(Error *error) {
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           fail_run(error, "cannot write to standard output: %s", strerror(errno));
}

void print_json(json_t *object) {
    json_dumpf(object, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(object);
}
