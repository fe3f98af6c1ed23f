// Loads a YAML document, which is a file or is built in, and the documents that it `extends:`.
#pragma once

#include "config/entries.h"
#include "config/shipped.h"

typedef struct {
    const ShippedFile *shipped;
    const char *kind; // what messages call such a document
    // Optional: adjusts each file's entries before they are merged with the others.
    void (*adapt)(Entries *entries, const char *path, const char *text);
    // Optional: loads a name that is not a document, such as a model. Returns whether it did.
    bool (*read_non_document)(Entries *entries, const char *name, Source source);
    // Optional: returns the allocated path of the user's own document of that name, or NULL.
    char *(*own_file)(const char *name);
} ConfigLibrary;

// Appends the document as SOURCE_RECIPE, and each document that it extends with a lower precedence.
// A name is looked up as a file, then among the user's own documents, and then among the built-in
// ones.
bool config_library_read(const ConfigLibrary *library, Entries *entries, const char *name,
                         Error *error);
