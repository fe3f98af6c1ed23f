// Reads one of a source's tensors as FP32, dequantizing FP8 and merging LoRA adapters as needed.
#pragma once

#include "run/hf/source.h"

// The suffix of an FP8 tensor's scales. Despite the name "_scale_inv", values are multiplied by
// them.
extern const char SCALES_SUFFIX[];

// The name prefix under which a run's base/ folder keeps an imported FP8 tensor's original scales.
extern const char ORIGINAL_SCALES_PREFIX[];

typedef struct {
    Archive *archive;
    ArchiveTensor *values;
    ArchiveTensor *scales;    // only for FP8 values
    ArchiveTensor *remainder; // the low 16 bits of an FP32 master weight stored as BF16
} EncodedTensor;

typedef struct {
    WeightSource *source;
    EncodedTensor own;            // the weight itself
    EncodedTensor lora_a, lora_b; // absent unless they are to be merged in
    LoraLayout lora;

    // The dtype and scales in the original Hugging Face model, even after a chain of fine-tunes.
    struct {
        bool is_known;
        Dtype dtype;
        ArchiveTensor *scales;
    } original;
} SourceWeight;

// If `merges` is true, the weight includes the run's LoRA adapter for it, if there is one. A PEFT
// adapter in a model's folder is always merged.
bool weight_find(SourceWeight *weight, WeightSource *source, const char *name, bool merges,
                 Error *error);

// Whether the weight comes straight from a model's file, neither trained nor merged with an
// adapter.
bool weight_is_unmodified(const SourceWeight *weight);

bool weight_verify(const SourceWeight *weight, Region region, Error *error);
bool weight_read(const SourceWeight *weight, Region region, float *out, Error *error);

// Whether a stored tensor only supplements a weight: its scales, its low bits or a run's adapter.
bool name_is_auxiliary(const WeightSource *source, const char *name);

Shape shape_of_scales(Shape shape, const int64_t block[2]);

// Returns the scales of the blocks that overlap the region, or NULL. The caller frees them.
float *scales_read(WeightSource *source, ArchiveTensor *scales, Region region, Error *error);
