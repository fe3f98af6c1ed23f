// YAML documents that are files or are shipped, and that may begin from another with `extends:`.
#pragma once

#include "config/entries.h"
#include "config/shipped.h"

typedef struct {
    const ShippedFile *shipped;
    const char *kind; // what one of those is called
    // Optional: is shown each file's own entries, before they join the others.
    void (*adapt)(Entries *entries, const char *path, const char *text);
    // Optional: may give the entries for a name that is no document, and then returns true.
    bool (*stand_in)(Entries *entries, const char *name, Source source);
    // Optional: the path of the user's own document of that name, or NULL. It is freed.
    char *(*own_file)(const char *name);
} ConfigLibrary;

// Appends the document as SOURCE_RECIPE, and those that it extends as the sources before. A file
// goes before the user's own document of that name, and that before a shipped one.
bool config_library_read(const ConfigLibrary *library, Entries *entries, const char *name,
                         Error *error);
