// Parses the values of `moxie plan --sweep`.
#pragma once

#include "base/util.h"

enum { MAX_SWEPT_VALUES = 1024 };

typedef struct {
    char *key;
    StringList values;
} Sweep;

// `text` is KEY=A,B,..., where each is a value or a range of whole numbers: 4..17, 0..64+8 or
// 1024..65536x2. Free the sweep whether or not this succeeds.
bool sweep_parse(Sweep *sweep, const char *text, Error *error);
void sweep_free(Sweep *sweep);
