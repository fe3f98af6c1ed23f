#include "config/shipped.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

const ShippedFile *shipped_find(const ShippedFile *files, const char *name) {
    for (; files->name; files++) {
        if (strcasecmp(files->name, name) == 0)
            return files;
    }
    return NULL;
}

bool shipped_report_missing(const ShippedFile *files, const char *kind, const char *name,
                            Error *error) {
    char names[1024] = "";
    for (; files->name; files++) {
        const size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, "%s%s", length ? ", " : "", files->name);
    }
    return fail_input(error, "there is no file or %s called '%s' (the %ss are %s)", kind, name,
                      kind, names);
}
