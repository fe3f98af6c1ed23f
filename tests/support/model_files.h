// A model folder's tensors as raw bytes, to compare, or to write again with changes. The memory is
// freed at the end of the test.
#pragma once

#include "support/arrays.h"

// A short run on mock data with only the language model's loss, and the same in FP32.
#define TWO_MOCK_STEPS                                                                   \
    "data.mock=true train.seq_len=8 train.global_batch=2 train.threads=1 train.steps=2 " \
    "optimizer.warmup=0 loss.mtp=0 loss.indexer=0 loss.balance=0 "
#define TWO_STEPS TWO_MOCK_STEPS "precision=fp32 "

typedef struct {
    const char *name;
    Dtype dtype;
    Shape shape;
    uint8_t *bytes;
} Blob;

typedef struct {
    Blob *items;
    size_t count;
    const char *config;
} ModelFiles;

// Also checks that the index, if there is one, lists exactly the tensors in the files.
ModelFiles model_files_read(const char *folder);

// The shards are named 0.safetensors and so on. Each has a consecutive range of the tensors.
void model_files_write(const ModelFiles *model, const char *folder, int shards);

Blob *blob_find(const ModelFiles *model, const char *name); // or NULL
Blob *blob_named(const ModelFiles *model, const char *name);
Blob *blob_add(ModelFiles *model, const char *name, Dtype dtype, Shape shape); // of zeros
void blob_remove(ModelFiles *model, const char *name);

// The values as they are stored, without FP8 scales applied.
Array blob_values(const Blob *blob);
void blob_set(Blob *blob, Dtype dtype, const float *values);

bool blobs_equal(const Blob *a, const Blob *b);
void assert_same_model(const char *folder, const char *expected);

json_t *json_file(const char *path); // the caller owns it

// Sets keys in a JSON file. `members` is the text of an object without its braces, with ' for ".
void json_file_update(const char *path, const char *members);

// A writable copy of a fixture's model.
void copy_model(const char *fixture, const char *folder);

// The logits and losses of a fixed batch in FP32, by default with only the language model's loss.
Arrays logits_of(const char *settings);

// A key's value as compact JSON, or "absent".
const char *json_key(const char *path, const char *key);
