// The files that data.path stands for, and what each holds.
#pragma once

#include "data/intake.h"

typedef enum { INPUT_TEXT, INPUT_DOCUMENTS, INPUT_CONVERSATIONS, INPUT_PREPARED } InputKind;

typedef struct {
    char *path; // of a prepared dataset, its prefix
    InputKind kind;
    bool is_compressed;
    int64_t size;
} Input;

// All zeros is an empty list.
typedef struct {
    Input *items;
    size_t count;
} Inputs;

// A folder stands for the files in and under it, and a pattern for its matches. They come by name,
// without the run's folder, the cache, and the dataset at the prefix `output`, which may be NULL.
bool inputs_add(Inputs *inputs, Intake *intake, const char *path, const char *output, Error *error);
void inputs_free(Inputs *inputs);

// Refuses to join what holds conversations to what does not.
bool refuse_mixture(const char *conversations, const char *other, Error *error);

// Says so if data.field is set in vain.
void inputs_note_idle_field(const Intake *intake, bool has_documents);
