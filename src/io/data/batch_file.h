// A global batch from a safetensors file, laid out as transformers takes it.
#pragma once

#include "base/batch.h"
#include "base/error.h"

// Reads input_ids [B, S], and optionally labels, position_ids and attention_mask. Free the batch in
// any case.
bool batch_file_read(Batch *batch, const char *path, int64_t vocab_size, const Notes *notes,
                     Error *error);

SequenceSource batch_source(const Batch *batch);

uint64_t batch_fingerprint(const Batch *batch);
