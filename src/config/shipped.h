// The files of presets/, recipes/ and hardware/, built into the binary.
#pragma once

#include "base/error.h"

typedef struct {
    const char *name, *text;
} ShippedFile;

// Each array ends with a NULL name.
extern const ShippedFile SHIPPED_PRESETS[], SHIPPED_RECIPES[], SHIPPED_HARDWARE[];

// The files of src/io/chat/templates, from which the shipped chat templates are assembled.
extern const ShippedFile SHIPPED_CHAT_TEMPLATES[];

// Style sheets and scripts from each src/FOLDER/assets. Their names include the file extension.
extern const ShippedFile SHIPPED_ASSETS[];

// Ignores letter case. Returns NULL if there is no such file.
const ShippedFile *shipped_find(const ShippedFile *files, const char *name);

// Sets an error saying that `name` is neither a file nor one of `files`. `kind` is the message's
// word for one of `files`, such as "preset". Returns false.
bool shipped_report_missing(const ShippedFile *files, const char *kind, const char *name,
                            Error *error);
