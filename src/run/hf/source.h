// A source of weights: a Hugging Face model, or a run's checkpoint together with its base folder.
#pragma once

#include "config/recipe.h"
#include "engine/comm/comm.h"
#include "run/checkpoint/store.h"
#include "run/hf/peft_import.h"

// A run's base/ is a model folder with whatever its checkpoints omit. BASE_RECORD is its manifest.
extern const char BASE_FOLDER[], BASE_RECORD[];
enum { BASE_VERSION = 2 };

typedef struct {
    char *name;     // for messages
    Archive files;  // the model, or the run's base/; searched before `trained`
    json_t *config; // its config.json, or NULL
    char *config_path;
    int64_t block[2];    // the rows and columns that share an FP8 scale
    PeftAdapter adapter; // a PEFT adapter in the model's folder

    // The remaining fields are set only for a run.
    int64_t step;      // 0 for a model
    int64_t best_step; // the step with the lowest validation loss so far; 0 if unknown
    Archive trained;   // the checkpoint's weights
    Recipe recipe;
    uint64_t data_fingerprint;
    json_t *record; // the run's base/moxie-base.json
    json_t *copies; // from the record: maps each tied tensor to the name of its original
    CheckpointPin pin;
} WeightSource;

typedef struct {
    const char *name; // a folder, or a name on the hub
    int64_t step;     // the run's step to open; 0 for its newest
    // A callback that must verify every tensor that will be read, so that opening detects damage.
    bool (*check)(void *context, WeightSource *source, Error *error);
    void *context;
} SourceRequest;

// Collective. If any rank finds a checkpoint damaged, all fall back to the previous one, with a
// note. Close the source whether or not this succeeds.
bool source_open(WeightSource *source, SourceRequest request, Comm *comm, const Notes *notes,
                 Error *error);
void source_close(WeightSource *source);

bool source_has(const WeightSource *source, const char *name);

// Whether the source's quantization_config is DeepSeek's blockwise FP8.
bool source_has_fp8_config(const WeightSource *source);

// The name under which a tensor is stored. A tied tensor is stored under its original's name.
const char *source_resolve(const WeightSource *source, const char *name);

// Finds a file in the model's folder. The caller frees `*path`, which is NULL if there is none.
bool source_find_file(WeightSource *source, const char *file, char **path, Error *error);
