// A model folder's tensors, byte for byte, to compare or to write again with changes. They last
// until the end of the test.
#pragma once

#include "support/arrays.h"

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

// Checks that an index, if there is one, names just what the files have.
ModelFiles model_files_read(const char *folder);

// The shards are named 0.safetensors and so on. Each has a run of the tensors.
void model_files_write(const ModelFiles *model, const char *folder, int shards);

Blob *blob_find(const ModelFiles *model, const char *name); // or NULL
Blob *blob_named(const ModelFiles *model, const char *name);
Blob *blob_add(ModelFiles *model, const char *name, Dtype dtype, Shape shape); // of zeros
void blob_remove(ModelFiles *model, const char *name);

// As they are stored, without any scales.
Array blob_values(const Blob *blob);
void blob_set(Blob *blob, Dtype dtype, const float *values);

bool blobs_equal(const Blob *a, const Blob *b);
void assert_same_model(const char *folder, const char *expected);

json_t *json_file(const char *path); // the caller owns it

// A key's value as compact JSON, or "absent".
const char *json_key(const char *path, const char *key);
