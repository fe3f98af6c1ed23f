// `moxie plan --sweep`.
#pragma once

#include "run/recipe/draft.h"

// A recipe's parallel.layout suits only one number of layers and chunks. If `key` is to vary those,
// this unsets it, with a note.
void balance_chunks_to_vary(Draft *draft, const char *key, const Notes *notes);

// `text` is KEY=LIST. It fails only if no value can be planned.
bool run_sweep(Draft *draft, const char *text, bool json, const Notes *notes, Error *error);
