// Describes how a weight is stored: as plain floats, or as codes (quantized values) together with
// the scales and other tensors that decode them. A weight may also be only a part of a stored
// tensor, such as one expert in a tensor of fused experts.
#pragma once

#include "run/hf/quantization.h"

// The suffix of the scales in DeepSeek's FP8 format. Despite the name "_scale_inv", values are
// multiplied by them.
extern const char SCALES_SUFFIX[];

typedef enum {
    ENCODING_PLAIN,
    ENCODING_BLOCK_FP8, // DeepSeek's format, the only quantization that Moxie also writes
    ENCODING_FP8,
    ENCODING_INT8,
    ENCODING_PACKED_INT, // each is value + 2^(bits - 1); packed into I32, low bits first
    ENCODING_FP4,        // E2M1; two in each byte, low bits first
} Encoding;

// A quantized value is (code - zero point) * scale. Each tensor but `values` may be NULL.
typedef struct {
    Archive *archive;
    ArchiveTensor *values;
    ArchiveTensor *remainder;            // the low 16 bits of an FP32 master weight stored as BF16
    ArchiveTensor *scales, *zero_points; // one of each for every block
    ArchiveTensor *global_scale;         // multiplies NVFP4's scales; see `divides`
    ArchiveTensor *column_groups;        // g_idx: each column's block, if blocks are not contiguous
    ArchiveTensor *unpacked_shape;
    Encoding encoding;
    int bits; // of a packed code
    // Whether the scales are divided by `global_scale`, as in compressed-tensors. In ModelOpt's
    // format they are multiplied by it.
    bool divides;
    int64_t block[2];
    Shape shape; // of the weight that is read

    // Element (i, j) of the weight is element (first_row + i, first_col + j * col_step) of the
    // stored matrix. In a 3-D tensor, `matrix` is that matrix's index. A quantized weight always
    // uses all the columns.
    int64_t matrix, first_row, first_col, col_step;
} EncodedTensor;

// Finds the tensor `stored` and its scales, and checks their types and shapes.
bool encoded_find(EncodedTensor *encoded, Archive *archive, const char *stored,
                  const Quantization *quantization, Error *error);

// If `stored` holds the fused experts that include the model's weight `name`, selects that weight.
// Otherwise it is like encoded_find().
bool encoded_find_weight(EncodedTensor *encoded, Archive *archive, const char *stored,
                         const char *name, const Quantization *quantization, Error *error);

// Whether the weight is only a part of the stored tensor.
bool encoded_is_part(const EncodedTensor *encoded);

// Lists the stored tensors that make up the weight, and returns their number.
enum { MAX_ENCODED_TENSORS = 7 };
size_t encoded_tensors(const EncodedTensor *encoded, ArchiveTensor *out[MAX_ENCODED_TENSORS]);

// For a tensor that helps to decode a weight, such as its scales, returns the model's name for that
// weight. Otherwise returns an empty name.
TensorName name_decoded_by(const char *stored);

// The shape of the scales of a matrix, or of a stack of matrices.
Shape shape_of_scales(Shape shape, const int64_t block[2]);

// Whether `scales` has a type and shape that fit a weight in DeepSeek's FP8 format.
bool block_scales_fit(const ArchiveTensor *scales, Shape shape, const int64_t block[2]);
