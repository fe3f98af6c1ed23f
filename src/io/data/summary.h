// What a dataset holds, as JSON. docs/data.md lists the fields.
#pragma once

#include <jansson.h>

#include "io/data/dataset.h"

// `problem` is why the dataset could not be split for training, or NULL if it is split.
json_t *dataset_summary(const Dataset *dataset, const Recipe *recipe, const char *problem);

// Documents are numbered from 0, through all the parts.
int64_t dataset_documents(const Dataset *dataset);

// Of a document that is no conversation it gives at most `max_tokens`.
json_t *document_sample(const Dataset *dataset, int64_t document, int64_t max_tokens);

// A training sequence, as the model gets it.
json_t *sequence_sample(const Dataset *dataset, int64_t index, int64_t seq_len);
