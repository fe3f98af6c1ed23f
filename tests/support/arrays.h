// Named arrays of floats, from a safetensors file or an engine, to compare with one another.
// They last until the end of the test.
#pragma once

#include "engine/model/slices.h"
#include "io/storage/safetensors.h"
#include "support/check.h"

typedef struct {
    const char *name;
    float *values;
    int64_t count;
} Array;

typedef struct {
    Array *items;
    size_t count;
} Arrays;

Arrays arrays_create(void);
Array *arrays_add(Arrays *arrays, const char *name, int64_t count);
void arrays_add_slices(Arrays *arrays, Device *device, SliceList slices); // frees the slices
Arrays arrays_read(const char *path);
Array array_named(Arrays arrays, const char *name);

Arrays arrays_without(Arrays arrays, const char *part); // the arrays whose names lack `part`

// The norm of the difference over the norm of `expected`.
double relative_error(Array value, Array expected);

// The mean relative_error() of the arrays whose names start with "grad.".
double mean_gradient_error(Arrays values, Arrays expected);

// Both sides must have the same names, each within `tolerance`. A tolerance of 0 means equal bits.
void assert_arrays_agree(Arrays values, Arrays expected, double tolerance);

// Writes a file with one tensor for each name, all with the same type and shape.
void write_tensors(const char *path, Dtype dtype, Shape shape, size_t count,
                   const char *const names[], const void *const data[]);
