// Reads one global batch from a safetensors file that holds the inputs of a transformers model.
#pragma once

#include "base/batch.h"
#include "base/error.h"

// Reads input_ids [B, S], and labels, position_ids and attention_mask if present. Free the batch
// even after a failure.
bool batch_file_read(Batch *batch, const char *path, int64_t vocab_size, const Notes *notes,
                     Error *error);

SequenceSource batch_source(const Batch *batch);

uint64_t batch_fingerprint(const Batch *batch);
