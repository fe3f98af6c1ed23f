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
    Shape shape; // the shape of `own`, unless weight_resize() has changed it

    // The dtype and scales that the weight had in the original Hugging Face model, even if the
    // source is a run that started from another run. If the weight was quantized in a format that
    // Moxie cannot export, the dtype is BF16.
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

// Whether the weight is exactly what the source's model files store: it does not come from a
// checkpoint, has no adapter applied, is not resized, and is not a part of a fused tensor.
bool weight_is_as_stored(const SourceWeight *weight);

// Whether weight_is_as_stored() is true and the weight is plain floats or blockwise FP8. An export
// can then copy its bytes.
bool weight_can_be_copied(const SourceWeight *weight);

bool weight_verify(const SourceWeight *weight, Region region, Error *error);
bool weight_read(const SourceWeight *weight, Region region, float *out, Error *error);

// Sets `*same` to whether two weights have the same shape and the same bits.
bool weights_compare(const SourceWeight *a, const SourceWeight *b, bool *same, Error *error);

// Whether a stored tensor is not itself a weight of the model. Such tensors are a weight's scales,
// the low bits of an FP32 master weight, a run's LoRA matrices, and scales for activations.
bool name_is_auxiliary(const WeightSource *source, const char *stored);

// Returns the FP8 scales of the blocks that overlap the region, or NULL. The caller frees them.
float *scales_read(WeightSource *source, ArchiveTensor *scales, Region region, Error *error);
