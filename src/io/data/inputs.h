// The files that an item of data.path stands for, and what each holds.
#pragma once

#include "io/data/context.h"

typedef enum { INPUT_TEXT, INPUT_DOCUMENTS, INPUT_CONVERSATIONS, INPUT_PREPARED } InputKind;

// By its name within a folder. A name with the words of several splits has the last of them.
typedef enum { SPLIT_NONE, SPLIT_TRAIN, SPLIT_VALIDATION, SPLIT_TEST, SPLIT_COUNT } DataSplit;

typedef struct {
    char *path; // of a prepared dataset, its prefix
    InputKind kind;
    DataSplit split;
    size_t item; // of the setting that names it
    bool in_folder, is_compressed;
    bool is_encoded; // as UTF-16 or with a byte-order mark, which even the tokenizer of bytes drops
    bool is_short;   // so `head_hash` covers all of it
    uint64_t head_hash; // of the start of its content
    int64_t size;
} Input;

// All zeros is an empty list.
typedef struct {
    Input *items;
    size_t count;
} Inputs;

// A folder stands for the files in and under it, and a pattern for its matches. They come by name,
// without the run's folder, the cache, the dataset at the prefix `output`, which may be NULL, and
// the splits that the intake has no use for.
bool inputs_add(Inputs *inputs, DataContext *data_context, const char *path, const char *output,
                Error *error);
void inputs_take(Inputs *inputs, Input input);
void inputs_free(Inputs *inputs);

// Refuses to join what holds conversations to what does not.
bool refuse_mixture(const char *conversations, const char *other, Error *error);

// Files that were passed over, for one note about them all. All zeros is none.
typedef struct {
    size_t count;
    char *first;
} PassedOver;

void pass_over(PassedOver *files, const char *path);
void note_passed_over(const DataContext *data_context, PassedOver *files,
                      const char *reason); // and frees it
