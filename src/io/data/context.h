// What all that reads a recipe's data goes by.
#pragma once

#include "config/recipe.h"
#include "io/tokenizer/tokenizer.h"

enum { ANY_VOCAB_SIZE = INT32_MAX };

// Which of a folder's splits are wanted.
typedef enum { FOR_TRAINING, FOR_VALIDATION, FOR_EVALUATION } InputUse;

typedef struct {
    const Recipe *recipe;
    const Tokenizer *tokenizer;
    int64_t vocab_size; // ids must be below it
    const Notes *notes;
    double last_report;
    size_t mapped_files;
    bool checks_lazily; // a large dataset is not read through before it is used
    bool is_held_out;   // the files that are being read are not trained on
    InputUse use;
} DataContext;

// With ANY_VOCAB_SIZE.
DataContext data_context_for(const Recipe *recipe, const Tokenizer *tokenizer, const Notes *notes);

// Whether files are found, read and split as in the first release, whose runs resume that way.
static inline bool data_is_version_1(const DataContext *context) {
    return context->recipe->data.version == 1;
}

// Long work calls this often, and now and then it makes a note: well within parallel.timeout, so
// that whoever takes the notes can tell work from a stall. A `total` of 0 is unknown.
void data_report_progress(DataContext *context, const char *doing, const char *path, int64_t done,
                          int64_t total);

bool data_context_check_id(const DataContext *context, const char *path, int64_t largest_id,
                           Error *error);

// The token that ends a text file or a document of JSON Lines, or NO_TOKEN.
int32_t data_context_document_end(const DataContext *context, bool of_json_lines);

const char *data_context_tokenizer_name(const DataContext *context);
const char *data_context_field(const DataContext *context);
