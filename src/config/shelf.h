// YAML documents that are files or are shipped, and that may begin from another with `extends:`.
#pragma once

#include "config/entries.h"
#include "config/shipped.h"

typedef struct {
    const ShippedFile *shipped;
    const char *kind; // what one of those is called
    // Optional: is shown each file's own entries, before they join the others.
    void (*adapt)(Entries *entries, const char *path, const char *text);
} Shelf;

// Appends the document as SOURCE_RECIPE, and those that it extends as the sources before. A file
// goes before a shipped document of the same name.
bool shelf_read(const Shelf *shelf, Entries *entries, const char *name, Error *error);
