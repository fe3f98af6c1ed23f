// A source of weights: a Hugging Face model, or a run's checkpoint together with its base folder.
#pragma once

#include "config/recipe.h"
#include "engine/comm/comm.h"
#include "run/checkpoint/store.h"
#include "run/hf/peft_import.h"

// A run's base/ is a model folder with whatever its checkpoints omit. BASE_RECORD is its manifest.
extern const char BASE_FOLDER[], BASE_RECORD[];
enum { BASE_VERSION = 2 };

// The mean row of an embedding or output head, kept so that it is computed only once.
typedef struct {
    const ArchiveTensor *values, *of_adapter; // the weight's tensor, and its adapter's or NULL
    float *row;
} MeanRow;

typedef struct {
    char *name;      // for messages
    Archive files;   // the model, or the run's base/; searched before `trained`
    json_t *weights; // maps the model's names to those in `files`; see names_find()
    json_t *config;  // its config.json, or NULL; for a multimodal model, the text model's part
    bool is_wrapped; // the source is a multimodal model, such as Kimi-K2.5
    char *config_path;
    Quantization quantization;
    bool ties_embeddings; // the embedding stands in for a missing output head
    PeftAdapter adapter;  // the PEFT adapter that the source's name refers to
    MeanRow *means;
    size_t mean_count;

    // The remaining fields are set only for a run.
    int64_t step;      // 0 for a model
    int64_t best_step; // the step with the lowest validation loss so far; 0 if unknown
    Archive trained;   // the checkpoint's weights
    Recipe recipe;
    uint64_t data_fingerprint;
    json_t *record;    // the run's base/moxie-base.json
    json_t *copies;    // from the record: maps each tied tensor to the name of its original
    CheckpointPin pin; // keeps a running job from deleting the checkpoint while it is read
} WeightSource;

typedef struct {
    const char *name; // a folder, or a name on the hub
    int64_t step;     // the run's step to open; 0 for its newest
    // source_open() calls this on the opened source. It should verify the checksum of every tensor
    // that will be read, so that an older checkpoint can be chosen if this one is damaged.
    bool (*check)(void *context, WeightSource *source, Error *error);
    void *context;
} SourceRequest;

// Collective. If any rank finds a checkpoint damaged, all fall back to the previous one, with a
// note. Close the source whether or not this succeeds.
bool source_open(WeightSource *source, SourceRequest request, Comm *comm, const Notes *notes,
                 Error *error);
void source_close(WeightSource *source);

// Whether the source has a tensor that the model calls `name`.
bool source_has(const WeightSource *source, const char *name);

// Whether the source's quantization_config is DeepSeek's blockwise FP8.
bool source_has_fp8_config(const WeightSource *source);

// The vocabulary size that the source's recipe or config states, or 0. An adapter is not counted.
int64_t source_stated_vocab_size(const WeightSource *source);

// The number of rows in the embeddings that the adapter saved, or else source_stated_vocab_size().
int64_t source_vocab_size(const WeightSource *source);

// The name under which a tensor is stored. A tied tensor is stored under its original's name.
const char *source_resolve(const WeightSource *source, const char *name);

// Finds a file in the adapter's folder, or else in the model's. The caller frees `*path`, which is
// NULL if there is none.
bool source_find_file(WeightSource *source, const char *file, char **path, Error *error);

// Sets `*folder` to the adapter's folder if that has a tokenizer, and otherwise to the model's.
bool source_tokenizer_folder(WeightSource *source, ModelFolder **folder, Error *error);
