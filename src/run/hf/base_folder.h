// Writes a run's base/ folder: a Hugging Face model folder with what the checkpoints leave out,
// such as the tokenizer and the frozen weights. docs/reference/checkpoints.md has its format.
#pragma once

#include "engine/step/engine.h"
#include "io/chat/chat.h"
#include "io/storage/lease.h"
#include "run/hf/import.h"

typedef struct {
    const Engine *engine;
    const Import *import;       // zeroed for random weights
    const Tokenizer *tokenizer; // NULL to copy the tokenizer of model.weights, if any
    const ChatFormat *chat;     // NULL unless the run trains on conversations
    bool on_bucket;
    Lease *lease; // rank 0's lock on the run's folder, or NULL
} BaseRequest;

// Refuses a run folder that has a base/ which Moxie did not write.
bool base_check_ownership(const char *out, Error *error);

// Collective. This replaces any earlier base/ folder. Call it only if the run has no checkpoint
// yet, because existing checkpoints depend on the earlier folder.
bool base_write(const BaseRequest *request, Comm *comm, const Notes *notes, Error *error);
