#include "run/hf/weight.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "engine/optim/optimizer.h"
#include "run/hf/inventory.h"

const char SCALES_SUFFIX[] = "_scale_inv", ORIGINAL_SCALES_PREFIX[] = "former_scales.";
static const char WEIGHT_SUFFIX[] = "weight";

Shape shape_of_scales(Shape shape, const int64_t block[2]) {
    return (Shape){2, {ceil_div(shape.sizes[0], block[0]), ceil_div(shape.sizes[1], block[1])}};
}

static bool is_plain_float(Dtype dtype) {
    return dtype_widens_to_f32(dtype) && dtype != DTYPE_E4M3;
}

static bool check_scales(const WeightSource *source, const ArchiveTensor *scales, Shape shape,
                         Error *error) {
    const char *path = archive_path(&source->files, scales);
    const Shape wanted = shape_of_scales(shape, source->block);
    if (!shape_equal(scales->shape, wanted))
        return fail_input(error, "%s: %s has shape %s, but %s in blocks of %lld x %lld needs %s",
                          path, scales->name, format_shape(scales->shape).text,
                          format_shape(shape).text, (long long)source->block[0],
                          (long long)source->block[1], format_shape(wanted).text);
    return is_plain_float(scales->dtype) ||
           fail_input(error, "%s: %s has type %s; scales must be F32, BF16 or F16", path,
                      scales->name, dtype_name(scales->dtype));
}

static bool find_scales(EncodedTensor *encoded, WeightSource *source, Error *error) {
    const ArchiveTensor *values = encoded->values;
    const TensorName name = tensor_name("%s%s", values->name, SCALES_SUFFIX);
    if (values->shape.rank != 2)
        return fail_input(error, "%s: %s is FP8, which only a matrix may be", source->name,
                          values->name);
    if (!archive_has(&source->files, name.text))
        return fail_input(error, "%s: %s is FP8, but its scales are missing: no tensor %s",
                          source->name, values->name, name.text);
    encoded->scales = archive_find(&source->files, name.text, error);
    return encoded->scales && check_scales(source, encoded->scales, values->shape, error);
}

static Range blocks_touched(Range items, int64_t block) {
    return (Range){items.first / block, ceil_div(range_end(items), block) - items.first / block};
}

float *scales_read(WeightSource *source, ArchiveTensor *scales, Region region, Error *error) {
    const Region blocks = {blocks_touched(region.rows, source->block[0]),
                           blocks_touched(region.cols, source->block[1])};
    float *values = reallocate(NULL, (size_t)region_elements(blocks), sizeof *values);
    if (!archive_read(&source->files, scales, blocks, values, error)) {
        free(values);
        return NULL;
    }
    widen_to_f32(values, scales->dtype, region_elements(blocks));
    return values;
}

// Refuses FP8 values that were cast to a wider dtype without being scaled. They would load and
// train without an error, but their magnitudes are wrong.
static bool check_unscaled(const EncodedTensor *encoded, Error *error) {
    const ArchiveTensor *values = encoded->values;
    const TensorName scales = tensor_name("%s%s", values->name, SCALES_SUFFIX);
    return !archive_has(encoded->archive, scales.text) ||
           fail_input(error, "%s: %s is %s, not FP8, and yet there is a tensor %s",
                      archive_path(encoded->archive, values), values->name,
                      dtype_name(values->dtype), scales.text);
}

static bool find_remainder(EncodedTensor *encoded, Error *error) {
    const ArchiveTensor *low = encoded->remainder = archive_lookup(
        encoded->archive, tensor_name("%s%s", REMAINDER_PREFIX, encoded->values->name).text);
    return !low || (low->dtype == DTYPE_I16 && shape_equal(low->shape, encoded->values->shape)) ||
           fail_input(error, "%s has the wrong type or shape", low->name);
}

static bool find_encoded(EncodedTensor *encoded, WeightSource *source, const char *name,
                         Error *error) {
    if (!source_has(source, name))
        return fail_input(error, "%s has no tensor %s", source->name, name);
    name = source_resolve(source, name);
    Archive *archive = archive_has(&source->files, name) ? &source->files : &source->trained;
    *encoded = (EncodedTensor){archive, archive_find(archive, name, error)};
    const ArchiveTensor *values = encoded->values;
    if (!values)
        return false;
    if (values->dtype == DTYPE_E4M3)
        return find_scales(encoded, source, error);
    if (!is_plain_float(values->dtype))
        return fail_input(error, "%s: %s has type %s; weights must be F32, BF16, F16 or F8_E4M3",
                          archive_path(archive, values), name, dtype_name(values->dtype));
    return archive->is_checkpoint ? find_remainder(encoded, error) : check_unscaled(encoded, error);
}

static bool find_adapter(SourceWeight *weight, const char *name, Error *error) {
    WeightSource *source = weight->source;
    const int stem = (int)(strlen(name) - strlen(WEIGHT_SUFFIX));
    const TensorName a = tensor_name("%.*slora_A.weight", stem, name),
                     b = tensor_name("%.*slora_B.weight", stem, name);
    const Region whole = region_of_shape(weight->own.values->shape);
    const int64_t rank = source->recipe.lora.rank;
    weight->lora =
        (LoraLayout){rank, (float)(source->recipe.lora.alpha / (double)rank), .b_stride = 1};
    return !source_has(source, a.text) ||
           (find_encoded(&weight->lora_a, source, a.text, error) &&
            find_encoded(&weight->lora_b, source, b.text, error) &&
            ((shape_equal(weight->lora_a.values->shape, (Shape){2, {rank, whole.cols.count}}) &&
              shape_equal(weight->lora_b.values->shape, (Shape){2, {whole.rows.count, rank}})) ||
             fail_input(error, "%s: the adapter of %s does not fit it", source->name, name)));
}

static bool take_from_adapter(EncodedTensor *encoded, PeftAdapter *adapter, ArchiveTensor *tensor,
                              Error *error) {
    if (tensor)
        *encoded = (EncodedTensor){&adapter->tensors, tensor};
    return !tensor || is_plain_float(tensor->dtype) ||
           fail_input(error, "%s: %s has type %s; an adapter must be F32, BF16 or F16",
                      archive_path(&adapter->tensors, tensor), tensor->name,
                      dtype_name(tensor->dtype));
}

static bool find_peft_adapter(SourceWeight *weight, Error *error) {
    PeftAdapter *adapter = &weight->source->adapter;
    AdapterChange change;
    if (!adapter_find(adapter, weight->own.values, &change, error))
        return false;
    weight->lora = change.layout;
    return take_from_adapter(&weight->own, adapter, change.replacement, error) &&
           take_from_adapter(&weight->lora_a, adapter, change.a, error) &&
           take_from_adapter(&weight->lora_b, adapter, change.b, error);
}

static bool find_original(SourceWeight *weight, const char *name, Error *error) {
    WeightSource *source = weight->source;
    const char *type = json_get_string(json_object_get(source->record, "types"), name);
    weight->original.dtype = weight->own.values->dtype;
    weight->original.scales = weight->own.scales;
    weight->original.is_known =
        !source->step || (type && dtype_from_name(type, &weight->original.dtype));
    if (weight->original.dtype != DTYPE_E4M3 || weight->original.scales)
        return true;
    weight->original.scales =
        archive_find(&source->files, tensor_name("%s%s", ORIGINAL_SCALES_PREFIX, name).text, error);
    return weight->original.scales &&
           check_scales(source, weight->original.scales, weight->own.values->shape, error);
}

bool weight_find(SourceWeight *weight, WeightSource *source, const char *name, bool merges,
                 Error *error) {
    *weight = (SourceWeight){source};
    return find_encoded(&weight->own, source, name, error) && find_original(weight, name, error) &&
           (!source->adapter.config || find_peft_adapter(weight, error)) &&
           (!merges || !source->recipe.lora.rank || !ends_with(name, WEIGHT_SUFFIX) ||
            find_adapter(weight, name, error));
}

bool weight_is_unmodified(const SourceWeight *weight) {
    return weight->own.archive == &weight->source->files && !weight->lora_a.values;
}

bool name_is_auxiliary(const WeightSource *source, const char *name) {
    if (source->step && (starts_with(name, REMAINDER_PREFIX) ||
                         starts_with(name, ORIGINAL_SCALES_PREFIX) || strstr(name, ".lora_")))
        return true;
    const int stem = (int)strlen(name) - (int)strlen(SCALES_SUFFIX);
    return ends_with(name, SCALES_SUFFIX) &&
           source_has(source, tensor_name("%.*s", stem, name).text);
}

static bool verify_encoded(const EncodedTensor *encoded, Region region, Error *error) {
    return (!encoded->values || archive_verify(encoded->archive, encoded->values, region, error)) &&
           (!encoded->remainder ||
            archive_verify(encoded->archive, encoded->remainder, region, error));
}

static Region region_of_a(const SourceWeight *weight, Region region) {
    const LoraLayout *lora = &weight->lora;
    return (Region){{lora->a_row, lora->rank}, lora->is_transposed ? region.rows : region.cols};
}

static Region region_of_b(const SourceWeight *weight, Region region) {
    const LoraLayout *lora = &weight->lora;
    const Range rows = lora->is_transposed ? region.cols : region.rows;
    return (Region){{lora->b_row + rows.first, rows.count}, {0, lora->rank * lora->b_stride}};
}

bool weight_verify(const SourceWeight *weight, Region region, Error *error) {
    return verify_encoded(&weight->own, region, error) &&
           verify_encoded(&weight->lora_a, region_of_a(weight, region), error) &&
           verify_encoded(&weight->lora_b, region_of_b(weight, region), error);
}

static bool apply_scales(WeightSource *source, ArchiveTensor *stored, Region region, float *values,
                         Error *error) {
    float *scales = scales_read(source, stored, region, error);
    const int64_t height = source->block[0], width = source->block[1];
    const Range down = blocks_touched(region.rows, height),
                across = blocks_touched(region.cols, width);
    for (int64_t row = 0; scales && row < region.rows.count; row++) {
        const float *of_row =
            scales + ((region.rows.first + row) / height - down.first) * across.count;
        for (int64_t block = 0; block < across.count; block++) {
            const Range cols =
                range_overlap((Range){(across.first + block) * width, width}, region.cols);
            float *part = values + row * region.cols.count + cols.first - region.cols.first;
            const float scale = of_row[block];
            for (int64_t i = 0; i < cols.count; i++)
                part[i] *= scale;
        }
    }
    const bool ok = scales;
    free(scales);
    return ok;
}

static bool add_remainder(const EncodedTensor *encoded, Region region, float *values,
                          Error *error) {
    int16_t *low = reallocate(NULL, (size_t)region_elements(region), sizeof *low);
    const bool ok = archive_read(encoded->archive, encoded->remainder, region, low, error);
    for (int64_t i = 0; ok && i < region_elements(region); i++) {
        const uint32_t change = (uint32_t)low[i];
        values[i] = f32_from_bits(f32_bits(values[i]) + change);
    }
    free(low);
    return ok;
}

static bool read_encoded(WeightSource *source, const EncodedTensor *encoded, Region region,
                         float *out, Error *error) {
    if (!archive_read(encoded->archive, encoded->values, region, out, error))
        return false;
    widen_to_f32(out, encoded->values->dtype, region_elements(region));
    return (!encoded->scales || apply_scales(source, encoded->scales, region, out, error)) &&
           (!encoded->remainder || add_remainder(encoded, region, out, error));
}

// The update is accumulated separately and added last, so that the weight is rounded only once.
static void add_low_rank_update(float *restrict row, const float *a, const float *b,
                                int64_t b_stride, int64_t rank, int64_t cols, float scale,
                                float *restrict change) {
    memset(change, 0, (size_t)cols * sizeof *change);
    for (int64_t k = 0; k < rank; k++) {
        for (int64_t j = 0; j < cols; j++)
            change[j] += b[k * b_stride] * a[k * cols + j];
    }
    for (int64_t j = 0; j < cols; j++)
        row[j] -= 0 - scale * change[j]; // unlike +=, this preserves a negative zero
}

static float *transposed(float *matrix, Region region) {
    float *result = reallocate(NULL, (size_t)region_elements(region), sizeof *result);
    for (int64_t i = 0; i < region_elements(region); i++)
        result[i % region.cols.count * region.rows.count + i / region.cols.count] = matrix[i];
    free(matrix);
    return result;
}

static bool merge_adapter(const SourceWeight *weight, Region region, float *values, Error *error) {
    const LoraLayout *lora = &weight->lora;
    const Region of_a = region_of_a(weight, region), of_b = region_of_b(weight, region);
    const int64_t cols = region.cols.count;
    float *a = reallocate(NULL, (size_t)region_elements(of_a), sizeof *a),
          *b = reallocate(NULL, (size_t)region_elements(of_b), sizeof *b),
          *change = reallocate(NULL, (size_t)cols, sizeof *change);
    const bool ok = read_encoded(weight->source, &weight->lora_a, of_a, a, error) &&
                    read_encoded(weight->source, &weight->lora_b, of_b, b, error);
    if (ok && lora->is_transposed) {
        float *left = transposed(a, of_a);
        a = transposed(b, of_b);
        b = left;
    }
    for (int64_t row = 0; ok && row < region.rows.count; row++)
        add_low_rank_update(values + row * cols, a, b + row * of_b.cols.count + lora->b_column,
                            lora->b_stride, lora->rank, cols, lora->scale, change);
    free(change);
    free(b);
    free(a);
    return ok;
}

bool weight_read(const SourceWeight *weight, Region region, float *out, Error *error) {
    return read_encoded(weight->source, &weight->own, region, out, error) &&
           (!weight->lora_a.values || merge_adapter(weight, region, out, error));
}
