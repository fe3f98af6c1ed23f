// A run's base: a model folder with what its checkpoints lack. docs/checkpoints.md has its format.
#pragma once

#include "engine/step/engine.h"
#include "io/chat/chat.h"
#include "io/storage/lease.h"
#include "run/hf/import.h"

typedef struct {
    const Engine *engine;
    const Import *import;       // all zeros for random weights
    const Tokenizer *tokenizer; // NULL for that of the weights, if they have one
    const ChatFormat *chat;     // NULL unless the run trains on conversations
    bool on_bucket;
    Lease *lease; // the run's, on rank 0; or NULL
} BaseRequest;

// Refuses a run's folder in which something else has the base's name.
bool base_check_place(const char *out, Error *error);

// Collective. Replaces any earlier base, so the run must have no checkpoint.
bool base_write(const BaseRequest *request, Comm *comm, const Notes *notes, Error *error);
