// Predicts the settings that recipe_adapt_to_weights() will choose when a run starts, for commands
// that must neither download nor read the model's weights.
#pragma once

#include "run/recipe/draft.h"

// Returns the model.vocab_size of a run whose tokenizer has `tokens` tokens.
int64_t predict_vocab_size(const Recipe *recipe, int64_t tokens);

// Adds the grown model.vocab_size to the draft, and the lora.* settings that follow from new tokens
// and from a PEFT adapter. Fails if the draft names weights and cannot be loaded.
bool draft_adapt_to_weights(Draft *draft, const Notes *notes, Error *error);
