// Resolves the settings that depend on the tensors of model.weights, before an engine is planned.
#pragma once

#include "config/recipe.h"
#include "engine/comm/comm.h"

// Collective. Unties the embeddings if the stored ones differ. If `trains` is true, it also grows
// model.vocab_size to hold the tokenizer, takes lora.* from a PEFT adapter, and makes LoRA train
// embeddings that have new rows. A resumed run keeps what it chose when it began.
bool recipe_fit_weights(Recipe *recipe, bool trains, Comm *comm, const Notes *notes, Error *error);
