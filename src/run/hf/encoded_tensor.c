#include "run/hf/encoded_tensor.h"

#include "base/json.h"
#include "engine/optim/optimizer.h"

const char SCALES_SUFFIX[] = "_scale_inv";

// compressed-tensors and ModelOpt store a quantized weight as several tensors, whose names are the
// weight's name plus these suffixes. This file calls the tensors beside the quantized values, such
// as the scales, the weight's companions.
static const char PACKED[] = "_packed", SCALE[] = "_scale", ZERO_POINT[] = "_zero_point",
                  GLOBAL_SCALE[] = "_global_scale", SCALE_2[] = "_scale_2", GROUPS[] = "_g_idx",
                  SHAPE[] = "_shape";

enum { NVFP4_GROUP = 16, MX_GROUP = 32 };

TensorName name_decoded_by(const char *stored) {
    static const char *const SUFFIXES[] = {SCALES_SUFFIX, GLOBAL_SCALE, SCALE, SCALE_2,
                                           ZERO_POINT,    GROUPS,       SHAPE};
    TensorName name = name_unwrapped(stored);
    for (size_t i = 0; i < COUNT_OF(SUFFIXES); i++) {
        if (name_strip(&name, SUFFIXES[i]))
            return name;
    }
    return (TensorName){""};
}

Shape shape_of_scales(Shape shape, const int64_t block[2]) {
    for (int axis = 0; axis < 2; axis++) {
        int64_t *size = &shape.sizes[shape.rank - 2 + axis];
        *size = ceil_div(*size, block[axis]);
    }
    return shape;
}

static bool is_plain_float(Dtype dtype) {
    return dtype_widens_to_f32(dtype) && dtype != DTYPE_E4M3;
}

static bool is_power_of_two_type(Dtype dtype) {
    return dtype == DTYPE_E8M0 || dtype == DTYPE_U8;
}

bool block_scales_fit(const ArchiveTensor *scales, Shape shape, const int64_t block[2]) {
    return shape.rank >= 2 && shape_equal(scales->shape, shape_of_scales(shape, block)) &&
           (is_plain_float(scales->dtype) || is_power_of_two_type(scales->dtype));
}

static TensorName companion_name(const EncodedTensor *encoded, const char *suffix) {
    TensorName stem = tensor_name("%s", encoded->values->name);
    name_strip(&stem, PACKED);
    return tensor_name("%s%s", stem.text, suffix);
}

static bool has_companion(const EncodedTensor *encoded, const char *suffix) {
    return archive_has(encoded->archive, companion_name(encoded, suffix).text);
}

// Leaves `*tensor` as it is if there is no such tensor.
static bool find_companion(const EncodedTensor *encoded, const char *suffix, ArchiveTensor **tensor,
                           Error *error) {
    return !has_companion(encoded, suffix) ||
           (*tensor = archive_find(encoded->archive, companion_name(encoded, suffix).text, error));
}

static bool require_companion(const EncodedTensor *encoded, const char *suffix,
                              ArchiveTensor **tensor, Error *error) {
    if (has_companion(encoded, suffix))
        return find_companion(encoded, suffix, tensor, error);
    return fail_input(error, "%s: %s is quantized, but cannot be decoded: there is no tensor %s",
                      encoded->archive->folder.name, encoded->values->name,
                      companion_name(encoded, suffix).text);
}

static bool refuse(const EncodedTensor *encoded, const ArchiveTensor *tensor, Error *error) {
    return fail_input(error, "%s: %s has type %s and shape %s, which do not fit the quantized %s",
                      archive_path(encoded->archive, tensor), tensor->name,
                      dtype_name(tensor->dtype), format_shape(tensor->shape).text,
                      encoded->values->name);
}

static bool find_block_fp8(EncodedTensor *encoded, const Quantization *quantization, Error *error) {
    encoded->encoding = ENCODING_BLOCK_FP8;
    memcpy(encoded->block, quantization->block, sizeof encoded->block);
    if (!require_companion(encoded, SCALES_SUFFIX, &encoded->scales, error))
        return false;
    const ArchiveTensor *scales = encoded->scales;
    const Shape wanted = shape_of_scales(encoded->shape, encoded->block);
    if (!shape_equal(scales->shape, wanted))
        return fail_input(error, "%s: %s has shape %s, but %s in blocks of %lld x %lld needs %s",
                          archive_path(encoded->archive, scales), scales->name,
                          format_shape(scales->shape).text, format_shape(encoded->shape).text,
                          (long long)encoded->block[0], (long long)encoded->block[1],
                          format_shape(wanted).text);
    return block_scales_fit(scales, encoded->shape, encoded->block) ||
           refuse(encoded, scales, error);
}

// Packing pads each row to whole 32-bit words, so the matrix's true shape is stored in a separate
// tensor, weight_shape.
static bool read_unpacked_shape(EncodedTensor *encoded, Error *error) {
    if (!require_companion(encoded, SHAPE, &encoded->unpacked_shape, error))
        return false;
    ArchiveTensor *stated = encoded->unpacked_shape;
    union {
        int64_t wide[2];
        int32_t narrow[2];
    } sizes;
    if (!shape_equal(stated->shape, (Shape){1, {2}}) ||
        (stated->dtype != DTYPE_I64 && stated->dtype != DTYPE_I32))
        return refuse(encoded, stated, error);
    if (!archive_read(encoded->archive, stated, region_of_shape(stated->shape), &sizes, error))
        return false;
    const int64_t rows = stated->dtype == DTYPE_I64 ? sizes.wide[0] : sizes.narrow[0],
                  cols = stated->dtype == DTYPE_I64 ? sizes.wide[1] : sizes.narrow[1];
    const Shape packed = encoded->shape;
    encoded->shape = (Shape){2, {rows, cols}};
    // Infer the bits per code from the packed width. With at most four columns, both 4-bit and
    // 8-bit codes fill one word, so such a matrix is refused.
    for (int bits = 4; bits <= 8 && cols > 4 && cols < INT32_MAX; bits += 4) {
        if (shape_equal(packed, (Shape){2, {rows, ceil_div(cols * bits, 32)}}))
            encoded->bits = bits;
    }
    return encoded->bits ||
           fail_input(error, "%s: %s has shape %s, which is not %s quantized to 4 or 8 bits",
                      archive_path(encoded->archive, encoded->values), encoded->values->name,
                      format_shape(packed).text, format_shape(encoded->shape).text);
}

static bool find_global_scale(EncodedTensor *encoded, Error *error) {
    encoded->divides = ends_with(encoded->values->name, PACKED);
    if (encoded->scales->dtype != DTYPE_E4M3)
        return is_power_of_two_type(encoded->scales->dtype) ||
               refuse(encoded, encoded->scales, error);
    return require_companion(encoded, encoded->divides ? GLOBAL_SCALE : SCALE_2,
                             &encoded->global_scale, error) &&
           ((is_plain_float(encoded->global_scale->dtype) &&
             shape_elements(encoded->global_scale->shape) == 1) ||
            refuse(encoded, encoded->global_scale, error));
}

// Sets the block size to rows x cols if that agrees with the shape of the scales. Sets `*conflicts`
// if an earlier call found a different size that also agrees.
static void try_block(EncodedTensor *encoded, int64_t rows, int64_t cols, bool *conflicts) {
    const int64_t block[2] = {min_i64(rows, encoded->shape.sizes[0]),
                              min_i64(cols, encoded->shape.sizes[1])};
    if (block[0] < 1 || block[1] < 1 ||
        !shape_equal(encoded->scales->shape, shape_of_scales(encoded->shape, block)))
        return;
    *conflicts |= encoded->block[0] && memcmp(encoded->block, block, sizeof block) != 0;
    memcpy(encoded->block, block, sizeof block);
}

// Finds the size of the blocks that share a scale. A config may have several quantization schemes,
// and assigns them to modules by name patterns. Moxie does not evaluate the patterns, but picks the
// scheme whose block size agrees with the shape of the scales.
static bool find_block(EncodedTensor *encoded, const Quantization *quantization, Error *error) {
    const Shape scales = encoded->scales->shape;
    const int64_t rows = encoded->shape.sizes[0], cols = encoded->shape.sizes[1];
    if (shape_elements(scales) == 1 || shape_equal(scales, (Shape){1, {rows}}) ||
        shape_equal(scales, (Shape){2, {rows, 1}})) {
        encoded->block[0] = shape_elements(scales) == 1 ? rows : 1;
        encoded->block[1] = cols;
        return true;
    }
    bool conflicts = false;
    json_t *schemes = quantization_schemes(quantization);
    for (size_t i = 0; i < json_array_size(schemes); i++) {
        const json_t *scheme = json_array_get(schemes, i),
                     *sizes = json_object_get(scheme, "block_structure");
        try_block(encoded, 1, json_get_integer(scheme, "group_size"), &conflicts);
        try_block(encoded, json_integer_value(json_array_get(sizes, 0)),
                  json_integer_value(json_array_get(sizes, 1)), &conflicts);
    }
    json_decref(schemes);
    if (!encoded->block[0] && encoded->encoding == ENCODING_FP4)
        try_block(encoded, 1, encoded->global_scale ? NVFP4_GROUP : MX_GROUP, &conflicts);
    return (encoded->block[0] && !conflicts) ||
           fail_input(error,
                      "%s: %s has shape %s, which fits %s group_size or block_structure in "
                      "quantization_config for a matrix of %s",
                      archive_path(encoded->archive, encoded->scales), encoded->scales->name,
                      format_shape(scales).text, conflicts ? "more than one" : "no",
                      format_shape(encoded->shape).text);
}

// I32 zero points are packed like the codes, except that a word holds values of consecutive rows,
// and not of consecutive columns. Zero points of other types have the same shape as the scales.
static bool check_zero_points(const EncodedTensor *encoded, Error *error) {
    const ArchiveTensor *zeros = encoded->zero_points;
    const Shape grid = shape_of_scales(encoded->shape, encoded->block);
    const bool fits =
        zeros->dtype == DTYPE_I32
            ? encoded->encoding == ENCODING_PACKED_INT &&
                  shape_equal(
                      zeros->shape,
                      (Shape){2, {ceil_div(grid.sizes[0] * encoded->bits, 32), grid.sizes[1]}})
            : (zeros->dtype == DTYPE_I8 || dtype_widens_to_f32(zeros->dtype)) &&
                  shape_equal(zeros->shape, encoded->scales->shape);
    return fits || refuse(encoded, zeros, error);
}

// Whether the weight must have zero points: its codes are integers, and every scheme in the config
// is asymmetric.
static bool needs_zero_points(const EncodedTensor *encoded, const Quantization *quantization) {
    json_t *schemes = quantization_schemes(quantization);
    bool needs = json_array_size(schemes) > 0 &&
                 (encoded->encoding == ENCODING_PACKED_INT || encoded->encoding == ENCODING_INT8);
    for (size_t i = 0; i < json_array_size(schemes); i++)
        needs &= json_is_false(json_object_get(json_array_get(schemes, i), "symmetric"));
    json_decref(schemes);
    return needs;
}

// Finds the tensors of a matrix that compressed-tensors or ModelOpt quantized.
static bool find_quantized(EncodedTensor *encoded, const Quantization *quantization, Error *error) {
    const Dtype dtype = encoded->values->dtype;
    encoded->encoding = dtype == DTYPE_E4M3  ? ENCODING_FP8
                        : dtype == DTYPE_I8  ? ENCODING_INT8
                        : dtype == DTYPE_I32 ? ENCODING_PACKED_INT
                                             : ENCODING_FP4;
    if (encoded->encoding == ENCODING_FP4) {
        encoded->bits = 4;
        encoded->shape.sizes[1] *= 2;
    }
    if ((encoded->encoding == ENCODING_PACKED_INT && !read_unpacked_shape(encoded, error)) ||
        !require_companion(encoded, SCALE, &encoded->scales, error) ||
        (encoded->encoding == ENCODING_FP4 && !find_global_scale(encoded, error)))
        return false;
    const Dtype scales = encoded->scales->dtype;
    if (!dtype_widens_to_f32(scales) && !is_power_of_two_type(scales))
        return refuse(encoded, encoded->scales, error);
    if (!encoded->global_scale &&
        (has_companion(encoded, GLOBAL_SCALE) || has_companion(encoded, SCALE_2)))
        return fail_input(error, "%s: %s is quantized with a global scale, but is not NVFP4",
                          encoded->archive->folder.name, encoded->values->name);
    if (!find_block(encoded, quantization, error) ||
        !(needs_zero_points(encoded, quantization) ? require_companion : find_companion)(
            encoded, ZERO_POINT, &encoded->zero_points, error) ||
        (encoded->zero_points && !check_zero_points(encoded, error)) ||
        !find_companion(encoded, GROUPS, &encoded->column_groups, error))
        return false;
    const ArchiveTensor *groups = encoded->column_groups;
    return !groups ||
           (groups->dtype == DTYPE_I32 &&
            shape_equal(groups->shape, (Shape){1, {encoded->shape.sizes[1]}})) ||
           refuse(encoded, groups, error);
}

// Refuses an unquantized weight that has scales. It most likely holds quantized values that were
// cast to a wider dtype without being scaled. They would load and train without an error, but their
// magnitudes are wrong.
static bool check_unscaled(const EncodedTensor *encoded, Error *error) {
    const ArchiveTensor *values = encoded->values;
    const char *suffix = has_companion(encoded, SCALE) ? SCALE : SCALES_SUFFIX;
    return !has_companion(encoded, suffix) ||
           fail_input(error,
                      "%s: %s is %s, not FP8 or quantized otherwise, and yet there is a tensor %s",
                      archive_path(encoded->archive, values), values->name,
                      dtype_name(values->dtype), companion_name(encoded, suffix).text);
}

static bool find_remainder(EncodedTensor *encoded, Error *error) {
    const ArchiveTensor *low = encoded->remainder = archive_lookup(
        encoded->archive, tensor_name("%s%s", REMAINDER_PREFIX, encoded->values->name).text);
    return !low || (low->dtype == DTYPE_I16 && shape_equal(low->shape, encoded->shape)) ||
           fail_input(error, "%s has the wrong type or shape", low->name);
}

bool encoded_find(EncodedTensor *encoded, Archive *archive, const char *stored,
                  const Quantization *quantization, Error *error) {
    *encoded = (EncodedTensor){archive, archive_find(archive, stored, error), .col_step = 1};
    const ArchiveTensor *values = encoded->values;
    if (!values)
        return false;
    const Shape shape = encoded->shape = values->shape;
    const Dtype dtype = values->dtype;
    const bool is_packed = ends_with(stored, PACKED),
               has_scale =
                   (is_packed || ends_with(stored, ".weight")) && has_companion(encoded, SCALE);
    if (is_plain_float(dtype) && !is_packed)
        return archive->is_checkpoint ? find_remainder(encoded, error)
                                      : check_unscaled(encoded, error);
    if (is_packed ? dtype != DTYPE_I32 && dtype != DTYPE_U8
                  : dtype != DTYPE_E4M3 && !(has_scale && (dtype == DTYPE_I8 || dtype == DTYPE_U8)))
        return fail_input(error,
                          "%s: %s has type %s; weights must be F32, BF16 or F16, or be quantized "
                          "and have scales",
                          archive_path(archive, values), stored, dtype_name(dtype));
    const bool is_block_fp8 = dtype == DTYPE_E4M3 && !has_scale;
    if (!shape_elements(shape) || (shape.rank != 2 && !(is_block_fp8 && shape.rank == 3)))
        return fail_input(error, "%s: %s is quantized, which only a matrix may be",
                          archive_path(archive, values), stored);
    return (is_block_fp8 ? find_block_fp8 : find_quantized)(encoded, quantization, error);
}

bool encoded_find_weight(EncodedTensor *encoded, Archive *archive, const char *stored,
                         const char *name, const Quantization *quantization, Error *error) {
    if (!encoded_find(encoded, archive, stored, quantization, error))
        return false;
    const FusedExpert fused = fused_expert_of(name);
    if (fused.expert < 0 || !ends_with(stored, "_proj"))
        return true;
    const Shape stack = encoded->shape;
    if (stack.rank != 3 || fused.expert >= stack.sizes[0] || stack.sizes[1] % fused.parts)
        return fail_input(error, "%s: the fused experts %s have shape %s, which cannot hold %s",
                          archive_path(archive, encoded->values), stored, format_shape(stack).text,
                          name);
    encoded->shape = (Shape){2, {stack.sizes[1] / fused.parts, stack.sizes[2]}};
    encoded->matrix = fused.expert;
    encoded->first_row = fused.part * encoded->shape.sizes[0];
    return true;
}

bool encoded_is_part(const EncodedTensor *encoded) {
    return encoded->encoding <= ENCODING_BLOCK_FP8 &&
           !shape_equal(encoded->shape, encoded->values->shape);
}

size_t encoded_tensors(const EncodedTensor *encoded, ArchiveTensor *out[MAX_ENCODED_TENSORS]) {
    ArchiveTensor *const all[MAX_ENCODED_TENSORS] = {
        encoded->values,       encoded->remainder,     encoded->scales,        encoded->zero_points,
        encoded->global_scale, encoded->column_groups, encoded->unpacked_shape};
    size_t count = 0;
    for (size_t i = 0; i < MAX_ENCODED_TENSORS; i++) {
        if (all[i])
            out[count++] = all[i];
    }
    return count;
}
