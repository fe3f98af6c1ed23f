// Where weights come from: a Hugging Face model, or a run's newest whole checkpoint and its base.
#pragma once

#include "config/recipe.h"
#include "engine/comm/comm.h"
#include "run/checkpoint/store.h"
#include "run/hf/peft_import.h"

// A run's base is a model folder with what its checkpoints lack, and this record of it.
extern const char BASE_FOLDER[], BASE_RECORD[];
enum { BASE_VERSION = 2 };

typedef struct {
    char *name;     // for messages
    Archive files;  // the model, or the run's base; where both have a tensor, this one counts
    json_t *config; // its config.json, or NULL
    char *config_path;
    int64_t block[2];    // the rows and columns that share an FP8 scale
    PeftAdapter adapter; // the one beside a model's weights

    // Of a run.
    int64_t step;      // 0 for a model
    int64_t best_step; // by validation loss, up to that one; 0 if it does not say
    Archive trained;
    Recipe recipe;
    uint64_t data_fingerprint;
    json_t *record; // its base's moxie-base.json
    json_t *copies; // the record's: for each tensor that only repeats another, that one's name
    Hold hold;
} WeightSource;

typedef struct {
    const char *name; // a folder, or a name on the hub
    int64_t step;     // of a run; 0 for its newest
    // Finds and verifies all that will be read.
    bool (*check)(void *context, WeightSource *source, Error *error);
    void *context;
} SourceRequest;

// Collective. If a checkpoint turns out damaged on any rank, all go on to the one before it, with a
// note. Close the source whether or not this succeeds.
bool source_open(WeightSource *source, SourceRequest request, Comm *comm, const Notes *notes,
                 Error *error);
void source_close(WeightSource *source);

bool source_has(const WeightSource *source, const char *name);

// Whether its quantization_config is that of DeepSeek's FP8.
bool source_has_fp8_config(const WeightSource *source);

// The name under which a tensor is stored.
const char *source_resolve(const WeightSource *source, const char *name);

// One of the model's other files. The caller frees `*path`, which is NULL if there is none.
bool source_find_file(WeightSource *source, const char *file, char **path, Error *error);
