// The files of presets/, recipes/ and hardware/, built into the binary.
#pragma once

#include "base/error.h"

typedef struct {
    const char *name, *text;
} ShippedFile;

// Each ends with a NULL name.
extern const ShippedFile SHIPPED_PRESETS[], SHIPPED_RECIPES[], SHIPPED_HARDWARE[];

// Style sheets and scripts, from each src/FOLDER/assets, by their whole file names.
extern const ShippedFile SHIPPED_ASSETS[];

// Ignores letter case. NULL if there is none.
const ShippedFile *shipped_find(const ShippedFile *files, const char *name);

// Explains that `name` is neither a file nor one of `files`, which are `kind`s.
void shipped_report_missing(const ShippedFile *files, const char *kind, const char *name,
                            Error *error);
