// Checksums as a manifest spells them.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/json.h"
#include "base/text.h"

// Of the content, however its file is spaced.
static inline ShortText json_checksum(const json_t *json) {
    char *text = json_dumps(json, JSON_COMPACT | JSON_SORT_KEYS);
    const uint64_t checksum = XXH3_64bits(text, strlen(text));
    free(text);
    return format_hash(checksum);
}
