// One of a source's tensors as floats, however it is stored.
#pragma once

#include "run/hf/source.h"

// After an FP8 tensor's name. It is a factor, for all that it says.
extern const char SCALES_SUFFIX[];

// In a run's base, before the name of a tensor that came as FP8 and is now kept otherwise.
extern const char FORMER_SCALES_PREFIX[];

typedef struct {
    Archive *archive;
    Archived *values;
    Archived *scales;    // of FP8 values
    Archived *remainder; // the low bits of BF16 ones
} EncodedTensor;

typedef struct {
    WeightSource *source;
    EncodedTensor own;
    EncodedTensor lora_a, lora_b; // absent unless they are to be merged in
    LoraLayout lora;

    // As it was in the model's file that it came from, through however many runs.
    struct {
        bool is_known;
        Dtype dtype;
        Archived *scales;
    } former;
} SourceWeight;

// With `merges`, the weight includes the run's adapter of it, if there is one. It always includes
// the adapter beside a model.
bool weight_find(SourceWeight *weight, WeightSource *source, const char *name, bool merges,
                 Error *error);

// Whether it is just what a model's file holds, with nothing of a run's or of an adapter's.
bool weight_is_unmodified(const SourceWeight *weight);

bool weight_verify(const SourceWeight *weight, Box box, Error *error);
bool weight_read(const SourceWeight *weight, Box box, float *out, Error *error);

// Whether a source's tensor is only a part of another: scales, a remainder or a run's adapter.
bool name_is_auxiliary(const WeightSource *source, const char *name);

Shape shape_of_scales(Shape shape, const int64_t block[2]);

// Those of the blocks that a box touches, or NULL. The caller frees them.
float *scales_read(WeightSource *source, Archived *scales, Box box, Error *error);
