// What an archive's two halves share.
#pragma once

#include "run/checkpoint/archive.h"

// As it is listed, without reading any file; or NULL.
static inline Archived *archive_lookup(const Archive *archive, const char *name) {
    const json_t *number = json_object_get(archive->tensor_numbers, name);
    return number ? &archive->tensors[json_integer_value(number)] : NULL;
}
