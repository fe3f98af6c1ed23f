// Files of logits, as `moxie probe` writes them.
#pragma once

#include "io/tokenizer/tokenizer.h"
#include "tools/verify/values.h"

// That it has input_ids, and logits for them. `*is_exact` tells whether those have more bits than a
// 16-bit type, and so were computed in FP32.
bool reference_check(const char *path, int64_t vocab_size, bool *is_exact, Error *error);

// Adds the sums and counts that evaluate_forward_match() reads. Padding is left out.
bool logits_compare(json_t *observed, const char *path, const char *reference, int64_t vocab_size,
                    Error *error);

// Writes one sequence as a batch.
bool batch_write_ids(const char *path, const int32_t *ids, int64_t count, Error *error);

// How many of that sequence's tokens, from `first` on, `moxie generate` would draw from these
// logits, at temperature 1 and with seed 0.
bool logits_replay(int64_t *agreeing, const char *path, const Tokens *tokens, int64_t first,
                   int64_t vocab_size, Error *error);
