// The settings and state that all stages of data loading share.
#pragma once

#include "config/recipe.h"
#include "io/tokenizer/tokenizer.h"

enum { ANY_VOCAB_SIZE = INT32_MAX };

// What the data is for, which decides the splits that are read from a folder.
typedef enum { FOR_TRAINING, FOR_VALIDATION, FOR_EVALUATION } InputUse;

typedef struct {
    const Recipe *recipe;
    const Tokenizer *tokenizer;
    int64_t vocab_size; // token ids must be below this
    const Notes *notes;
    double last_report; // the time of the last progress note
    size_t mapped_files;
    int64_t released_at; // the token at which corpus_release() last released memory
    bool checks_lazily;  // a large dataset's ids are checked as they are read, not up front
    bool is_held_out;    // the files now being read are not for training
    InputUse use;
} DataContext;

// The new context has a `vocab_size` of ANY_VOCAB_SIZE.
DataContext data_context_for(const Recipe *recipe, const Tokenizer *tokenizer, const Notes *notes);

// Whether files are found, read and split as in the first release, so that its runs can resume.
static inline bool data_is_version_1(const DataContext *context) {
    return context->recipe->data.version == 1;
}

// Call this often during slow work. It writes a note several times per parallel.timeout, so that
// the work is not mistaken for a hang. `total` is 0 if unknown.
void data_report_progress(DataContext *context, const char *doing, const char *path, int64_t done,
                          int64_t total);

bool data_context_check_id(const DataContext *context, const char *path, int64_t largest_id,
                           Error *error);

// Returns the token that ends each JSON Lines document or text file, or NO_TOKEN if none is added.
int32_t data_context_document_end(const DataContext *context, bool of_json_lines);

const char *data_tokenizer_name(const Recipe *recipe);
const char *data_context_field(const DataContext *context); // the JSON key of a document's text
