// An engine's first weights.
#pragma once

#include "engine/step/engine.h"
#include "run/hf/base.h"
#include "run/train/run_folder.h"

// What an engine starts from. All zeros is random weights. It must not move once opened.
typedef struct {
    WeightSource source;
    Import import;
} Origin;

// Collective. Checks the source `name` against an engine, which may be dry, and fetches the files
// with this rank's rows. Close the origin whether or not this succeeds.
bool origin_open(Origin *origin, const char *name, const Engine *engine, Comm *comm,
                 const Notes *notes, Error *error);
void origin_close(Origin *origin);

// Collective. Writes the run's base, so that nothing later needs the origin.
bool origin_keep(const Origin *origin, const Engine *engine, const Tokenizer *tokenizer,
                 const ChatFormat *chat, const RunFolder *folder, Comm *comm, const Notes *notes,
                 Error *error);

// Sets this rank's own rows. Adapters that the origin lacks start anew.
bool weights_start(Engine *engine, const Origin *origin, Error *error);
