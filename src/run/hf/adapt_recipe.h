// Resolves the settings that depend on the tensors of model.weights, before an engine is planned.
#pragma once

#include "config/recipe.h"
#include "engine/comm/comm.h"
#include "run/hf/untrained_tokens.h"

// Collective. Unties the embedding and the output head if their stored values differ. If `trains`
// is true, it also grows model.vocab_size to the tokenizer's size, takes lora.* settings from a
// PEFT adapter, and sets lora.train_embeddings if the embeddings have new rows. A resumed run keeps
// the values that it began with.
bool recipe_adapt_to_weights(Recipe *recipe, bool trains, Comm *comm, const Notes *notes,
                             Error *error);

// Collective. Call it once the data is open. It sets lora.train_embeddings if the run must learn
// tokens that fit in the embeddings, but that the weights were not trained on. A resumed run keeps
// the value that it began with.
bool recipe_adapt_to_tokens(Recipe *recipe, const TrainingData *data, Comm *comm,
                            const Notes *notes, Error *error);
