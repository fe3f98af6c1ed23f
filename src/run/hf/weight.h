// Reads one of a source's tensors as FP32. It decodes quantized values, merges LoRA adapters, and
// adds the rows of a grown vocabulary.
#pragma once

#include "run/hf/decode.h"
#include "run/hf/source.h"

// The name prefix under which a run's base/ folder keeps an imported FP8 tensor's original scales.
extern const char ORIGINAL_SCALES_PREFIX[];

typedef struct {
    WeightSource *source;
    EncodedTensor own; // the weight itself
    LoraUpdate update; // absent unless it is to be merged in
    TokenRows tokens;
    Shape shape; // that of `own`, unless the vocabulary has another size

    // The dtype and scales in the original Hugging Face model, even after a chain of fine-tunes. A
    // quantization that Moxie does not write counts as BF16.
    struct {
        bool is_known;
        Dtype dtype;
        ArchiveTensor *scales;
    } original;
} SourceWeight;

// If `merges` is true, the weight includes the source's LoRA adapter for it, if there is one.
bool weight_find(SourceWeight *weight, WeightSource *source, const char *name, bool merges,
                 Error *error);

// Gives an embedding or output head another number of rows. Each new row is the mean of the others.
void weight_resize(SourceWeight *weight, int64_t rows);

// Refers to one of the tensors in the source's files, so that its bytes can be copied.
SourceWeight weight_of_stored(WeightSource *source, ArchiveTensor *tensor);

// A tensor of the adapter that changes the weight as it is read, or NULL if none does.
const ArchiveTensor *weight_adapter_tensor(const SourceWeight *weight);

// Whether whole tensors in a model's files hold the weight, neither trained, merged nor resized.
bool weight_is_as_stored(const SourceWeight *weight);

// Whether the weight is also in a form that Moxie writes, so that an export can copy its bytes.
bool weight_is_unmodified(const SourceWeight *weight);

bool weight_verify(const SourceWeight *weight, Region region, Error *error);
bool weight_read(const SourceWeight *weight, Region region, float *out, Error *error);

// Sets `*same` to whether two weights have the same shape and the same bits.
bool weights_compare(const SourceWeight *a, const SourceWeight *b, bool *same, Error *error);

// Whether a stored tensor only supplements a weight, as its scales, its low bits or a run's adapter
// do, or is for quantizing activations.
bool name_is_auxiliary(const WeightSource *source, const char *stored);

// Returns the FP8 scales of the blocks that overlap the region, or NULL. The caller frees them.
float *scales_read(WeightSource *source, ArchiveTensor *scales, Region region, Error *error);
