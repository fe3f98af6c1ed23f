// Describes a dataset and its samples as JSON, for `moxie data`. docs/reference/data.md lists the
// fields.
#pragma once

#include <jansson.h>

#include "io/data/dataset.h"

// `problem` says why the dataset could not be split for training, or is NULL if it was split.
json_t *dataset_summary(const Dataset *dataset, const Recipe *recipe, const char *problem);

// Returns the number of documents. They are numbered from 0 across all training components.
int64_t dataset_documents(const Dataset *dataset);

// Describes one document. Text is cut to `max_tokens`, but a conversation is shown whole.
json_t *document_sample(const Dataset *dataset, int64_t document, int64_t max_tokens);

// Describes one training sample as the model receives it.
json_t *sequence_sample(const Dataset *dataset, int64_t index, int64_t seq_len);
